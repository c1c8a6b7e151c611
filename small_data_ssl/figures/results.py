"""Probe tables and run folders, read into rows; and the series and points that figures make."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from small_data_ssl import run_folder, scores
from small_data_ssl.cli import InputError, note
from small_data_ssl.tables import Row, number

RUN = ("method", "n", "seed", "flags", "deficit")  # what makes two runs the same experiment
UNTRAINED, PUBLISHED = "untrained", "published"
CLOSURE, LEVEL = "closure", "levels off with no hump"  # of a Fisher trace: vertical marks


class Panel(NamedTuple):
    subject: str  # a task, or a column of the log
    x_label: str
    y_label: str
    protocol: str = ""

    @property
    def title(self) -> str:
        return f"{self.subject}, {self.protocol}" if self.protocol else self.subject


class Series(NamedTuple):
    method: str
    details: str = ""  # what sets it apart from the method's other series
    kind: str = ""  # UNTRAINED and so on, which are drawn in the style of their plain series

    def but(self, detail: str) -> "Series":
        return self._replace(details=f"{self.details}, {detail}")

    @property
    def label(self) -> str:
        name = self.method + self.details
        if self.kind == PUBLISHED:
            return f"{PUBLISHED}: {name}"
        return f"{name}, {self.kind}" if self.kind else name


class Point(NamedTuple):
    """One seed's measurement."""

    panel: Panel
    series: Series
    x: float | str | None  # None for a level across the panel
    y: float | None  # None for a vertical mark
    is_bound: bool = False  # its run's kNN was still rising, so it is a lower bound


class Results:
    """A run is a row too, with its `log` and `folder`. Every row has its flags as `settings`."""

    def __init__(self, paths: list[Path], score: str) -> None:
        if missing := [path for path in paths if not path.exists()]:
            raise InputError(f"{missing[0]} does not exist")
        paths, self.score = list({path.resolve(): path for path in paths}.values()), score
        self.runs = one_for_each_seed([read_run(path) for path in paths if path.is_dir()])
        rows = one_for_each_seed([row for p in paths if not p.is_dir() for row in read_scores(p)])
        # A bundle is shown by its means, where it has more than one task.
        bundles = {row.get("data") for row in rows if re.match(r"mean(_partial|$)", row["task"])}
        rows = [r for r in rows if r.get("data") not in bundles or r["task"].startswith("mean")]
        self.baselines = [row for row in rows if is_baseline(row)]
        self.rows = [row for row in rows if not is_baseline(row)]
        self.all = rows + self.runs
        self.cached: dict[tuple[object, ...], set[str]] = {}

    def varies(self, row: Row, *columns: str) -> set[str]:
        """The values in the last column, among the rows that equal this one in the others."""
        key = (columns, *(row.get(column) for column in columns[:-1]))
        if key not in self.cached:
            rows = (r for r in self.all if all(r.get(c) == row.get(c) for c in columns[:-1]))
            self.cached[key] = {str(r.get(columns[-1]) or "") for r in rows}
        return self.cached[key]

    def series(self, row: Row, but: str = "") -> Series:
        """With all that tells this row from its method's others, so that only seeds are averaged.

        `but` is on the x axis.
        """
        others = [settings(flags) for flags in self.varies(row, "method", "flags")]
        own = [
            f"{name} {value}".strip()
            for name, value in row["settings"].items()
            if name != but and any(other.get(name) != value for other in others)
        ]
        if row.get("deficit") and but != "deficit":
            own.append(f"--deficit {row['deficit']}")
        if but != "n" and len(self.varies(row, "method", "n")) > 1:
            own.append(f"n={row['n']}")
        for column in ("pool", "data", *(("arch", "image_size") if is_baseline(row) else ())):
            if "task" in row and len(self.varies(row, "method", "task", "protocol", column)) > 1:
                own.append(f"{column}={row[column]}")
        return Series(row["method"], "".join(f" {x}" for x in (*own, row.get("apart")) if x))

    def accuracy(self, row: Row, x_label: str, x: float | str | None, series: Series) -> Point:
        panel = Panel(row["task"], x_label, f"accuracy, {self.score} epoch (%)", row["protocol"])
        return Point(panel, series, x, float(row[self.score]))

    def levels(self, x_label: str) -> Iterator[Point]:
        for row in filter(is_plain, self.baselines):
            yield self.accuracy(row, x_label, None, self.series(row))


def settings(flags: str) -> dict[str, str]:
    """The stored '--lr 0.1 --muon' -> {'--lr': '0.1', '--muon': ''}."""
    return dict(flag.partition(" ")[::2] for flag in re.split(r" (?=--)", flags) if flag)


def read_scores(path: Path) -> list[Row]:
    """With one name in `data` for each set of images, however its path was typed."""
    rows = scores.read(path)
    names: dict[str, str] = {}
    for row in rows:
        row["settings"] = settings(row.get("flags", ""))
        row["classifier"], *row["changes"] = row["protocol"].split("+")
        if row.get("data"):
            typed, place = row["data"].rstrip("/\\") or "/", scores.location(row, "data", path)
            if place and place not in names:
                names[place] = row["data_path"] if typed in names.values() else typed
            row["data"] = names.get(place, typed)
    return rows


def read_run(folder: Path) -> Row:
    about, log = run_folder.load_records(folder)
    found = {"settings": settings(about["flags"]), "log": log, "folder": folder}
    return about["config"] | about | found


def one_for_each_seed(rows: list[Row]) -> list[Row]:
    """Only different seeds are averaged. Another run of the same seed gets a series of its own."""
    groups: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        file = Path(row.get("checkpoint", ""))
        place = str(row.get("folder") or os.path.normpath(file.parent))
        same = (str(row.get(c) or "") for c in (RUN if "log" in row else scores.IDENTITY[1:]))
        groups.setdefault((file.name, *same), {})[place] = row
    for group in (group for group in groups.values() if len(group) > 1):
        note(f"warning: {' and '.join(group)} have one seed twice, so they are not averaged")
        for place, row in list(group.items())[1:]:
            row["apart"] = f"({place})"
    return [row for group in groups.values() for row in group.values()]


def is_baseline(row: Row) -> bool:
    return int(row["n"]) == 0


def is_plain(row: Row) -> bool:
    return not row.get("deficit") and not row.get("layer")


def is_final(row: Row) -> bool:
    """Under any name but those of a run's other checkpoints."""
    others = r"epoch_\d+|best|last|stable|(best|final)_monitor.*|final_\d+_epochs"
    return not re.fullmatch(rf"({others})\.pt", scores.file_name(row))


def logged(run: Row, column: str) -> list[tuple[int, float]]:
    """(epoch, value), before any cooldown."""
    log = [row for row in run["log"] if row.get(column) and "cooldown" not in row["phase"]]
    where = f"{run['folder'] / 'log.csv'}, {column}"
    return [(int(number(row["epoch"], where)), number(row[column], where)) for row in log]
