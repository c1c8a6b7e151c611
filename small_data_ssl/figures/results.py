"""Probe tables and run folders, read into rows; and the series and points that figures make."""

import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import stdev
from typing import NamedTuple

from small_data_ssl import run_folder, scores
from small_data_ssl.cli import InputError, note
from small_data_ssl.data import NAMED
from small_data_ssl.log import has_collapsed
from small_data_ssl.tables import Row, number, read_csv, read_table

RUN = ("method", "n", "seed", "flags", "deficit", "code", "source")  # equal in one experiment
SHARED = ("--data", "--arch", "--image-size", "--patch-size")  # told apart across methods too
UNTRAINED, INITIAL, PUBLISHED = "untrained", "its starting weights", "published"
CLOSURE, LEVEL = "closure", "levels off with no hump"  # of a Fisher trace: vertical marks
PEAK, SELECTED, PAST = "its peak", "selected", "past its peak"  # a vertical mark, a star, a shade
COOLED = "final.pt"  # a square: WSD rewound, so it is not on the line of the snapshots
ANCHOR = "at equal epochs"  # a level
AT_RIGHT = "right axis"
APART = {  # why one method's runs with the same flags are not averaged
    "code": "ran different code",
    "source": "drew their subsets from different sets of images",
    "train": "were scored by classifiers that were trained on different images",
}


class Panel(NamedTuple):
    subject: str  # a task, or a column of the log
    x_label: str
    y_label: str
    protocol: str = ""
    test: str = ""  # which images were scored
    spread: str = "range"  # of the seeds; or their mean's "standard error" or "95% interval"
    right_label: str = ""  # for the series that are AT_RIGHT
    name: str = ""  # the user's, in place of its title


class Series(NamedTuple):
    method: str
    details: str = ""  # what sets it apart from the method's other series
    kind: str = ""  # UNTRAINED and so on, which are drawn in the style of their plain series
    name: str = ""  # the user's, in place of the first two

    def but(self, detail: str) -> "Series":
        return self._replace(details=f"{self.details}, {detail}")

    @property
    def label(self) -> str:
        name = self.name or self.method + self.details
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
    papers_vit: str = ""  # its encoder, if that and its images are as in the papers
    seed: str = ""


def margin(values: Collection[float]) -> float:
    """Half the width of a 95% interval for their mean, by Student's t."""
    if not (freedom := len(values) - 1):
        return 0
    t = 1.96 + 2.4 / freedom + 2.8 / freedom**2 + 5.5 / freedom**4  # to within 3%
    return t * stdev(values) / math.sqrt(len(values))


class Results:
    """A run is a row too, with its `log` and `folder`. Every row has its flags as `settings`."""

    def __init__(self, paths: list[Path], score: str, task: str = "", protocol: str = "") -> None:
        if missing := [path for path in paths if not path.exists()]:
            raise InputError(f"{missing[0]} does not exist")
        paths, self.score = list({path.resolve(): path for path in paths}.values()), score
        logs = [path for path in paths if path.is_dir() or "phase" in read_table(path).header]
        self.runs = one_for_each_seed([*map(read_run, logs)])
        rows = one_for_each_seed([row for p in paths if p not in logs for row in read_scores(p)])
        share_names(rows)
        rows = only(only(rows, "task", task), "protocol", protocol)
        self.task, self.tasks = task, [row for row in rows if task or not is_mean(row)]
        # A bundle is shown by its means, where it has more than one task.
        bundles = {row.get("data") for row in rows if is_mean(row)}
        rows = [row for row in rows if row.get("data") not in bundles or is_mean(row)]
        self.baselines = [row for row in rows if is_baseline(row)]
        self.rows = [row for row in rows if not is_baseline(row)]
        self.all = self.tasks + [*filter(is_mean, rows)] + self.runs
        trained = {row.get("flags", "") for row in self.rows + self.runs}
        self.every_setting = [*map(settings, trained)]
        self.cached: dict[tuple[object, ...], set[str]] = {}
        self.remarks: set[str] = set()
        # Runs of several sizes that were saved at the same steps are compared at those steps.
        files = [*rows, *(row for run in self.runs for row in trace_table(run))]
        self.by_step = any(Path(row.get("checkpoint", "")).match("step_*.pt") for row in files)
        self.by_step |= any(any(run["folder"].glob("step_*.pt")) for run in self.runs)

    def clock(self, row: Row) -> str:
        """The column for the x axis along a run. Some stored tables have no steps."""
        return "step" if self.by_step and (row.get("step") or "log" in row) else "epoch"

    def scores_of(self, run: Row) -> list[Row]:
        """The rows of a run's files, wherever its folder has moved to since they were scored."""
        rows = [row for row in self.tasks if not row.get("replaced") and not row.get("layer")]
        # One row that matches is enough, since a run that was extended has older flags in others.
        places, folder = {r["place"] for r in rows if is_of(r, run)}, run["folder"].resolve()
        here = {place for place in places if Path(place).resolve() == folder}
        named = {place for place in places if Path(place).name == folder.name}
        places = here or named or (places if len(places) == 1 else set())
        rows = [row for row in rows if row["place"] in places]
        return [row for row in rows if all(row[column] == str(run[column]) for column in RUN[:3])]

    def varies(self, row: Row, *columns: str) -> set[str]:
        """The values in the last column, among the rows that equal this one in the others."""
        key = (columns, *(row.get(column) for column in columns[:-1]))
        if key not in self.cached:
            rows = (r for r in self.all if all(r.get(c) == row.get(c) for c in columns[:-1]))
            self.cached[key] = {str(r.get(columns[-1]) or "") for r in rows}
        return self.cached[key]

    def series(self, row: Row, but: str = "") -> Series:
        """With all that tells this row from its method's others, so that only seeds are averaged.

        `but` is on the x axis, and may be several words.
        """
        others = [settings(flags) for flags in self.varies(row, "method", "flags")]
        anyone = [] if is_baseline(row) else self.every_setting
        own = [
            f"{name} {value}".strip()
            for name, value in row["settings"].items()
            if name not in but.split()
            and any(x.get(name) != value for x in others + (anyone if name in SHARED else []))
        ]
        if row.get("deficit") and but != "deficit":
            own.append(f"--deficit {row['deficit']}")
        if "n" not in but.split() and len(self.varies(row, "method", "n")) > 1:
            own.append(f"n={row['n']}")
        scored = "method", "flags", "test", "protocol"  # of a run, the last two are None
        for column in ("pool", "arch", "image_size", "code", "source", "train"):
            unknown = {""} if column == "train" else set()  # shipped tables may lack that column
            if len(self.varies(row, *scored, column) - unknown) > 1:
                own.append(f"{column}={row.get(column) or 'unknown'}")
                if why := APART.get(column):
                    self.remarks.add(f"{row['method']} is several series, as its runs {why}")
        return Series(row["method"], "".join(f" {x}" for x in (*own, row.get("apart")) if x))

    def accuracy(self, row: Row, x_label: str, x: float | str | None, series: Series) -> Point:
        panel = task_panel(row, x_label, f"accuracy, probe's {self.score} epoch (%)")
        return Point(panel, series, x, float(row[self.score]), False, papers_vit(row), row["seed"])

    def levels(self, x_label: str) -> Iterator[Point]:
        for row in filter(is_plain, self.baselines):
            yield self.accuracy(row, x_label, None, self.series(row))


def is_of(row: Row, run: Row) -> bool:
    """A table puts an x before a digest, and some stored tables have no digests."""
    same = all(str(row.get(column) or 0) == str(run.get(column) or 0) for column in RUN[:5])
    return same and all(row.get(column) in (None, "", f"x{run.get(column)}") for column in RUN[5:])


def only(rows: list[Row], column: str, value: str) -> list[Row]:
    if value and value not in (known := dict.fromkeys(row[column] for row in rows)):
        raise InputError(f"no score has --{column} {value}. There are: {', '.join(known)}")
    return [row for row in rows if value in ("", row[column])]


def task_panel(row: Row, x_label: str, y_label: str) -> Panel:
    return Panel(row["task"], x_label, y_label, row["protocol"], row["test"])


def settings(flags: str) -> dict[str, str]:
    """The stored '--lr 0.1 --muon' -> {'--lr': '0.1', '--muon': ''}."""
    return dict(flag.partition(" ")[::2] for flag in re.split(r" (?=--)", flags) if flag)


def read_scores(path: Path) -> list[Row]:
    """What was stored as text becomes fields. A stored row may have no `test`."""
    rows = scores.read(path)
    for row in rows:
        row["settings"] = settings(row.get("flags", ""))
        row["classifier"], *row["changes"] = row["protocol"].split("+")
        where = scores.location(row, "data", path) or os.path.normpath(row.get("data", ""))
        is_named = row.get("data") in NAMED and not row.get("data_path")
        if not row.get("test") or (is_named and "partial" not in row["task"]):
            row["digest"] = row.get("test")
            row["test"] = f"{row['task']} in {where}"  # a name stands for the same images for ever
    return rows


def share_names(rows: list[Row]) -> None:
    """A folder that holds the very test images of a named set shares that set's panel."""
    names = {row["digest"]: row["test"] for row in rows if row.get("digest")}
    for row in rows:
        row["test"] = names.get(row["test"], row["test"])


def read_run(path: Path) -> Row:
    """A run's folder; or a log alone, which is named for its file."""
    folder = path if path.is_dir() else path.parent
    file = path / "log.csv" if path.is_dir() else path
    if file.exists() and not (file.name == "log.csv" and (folder / "run.json").exists()):
        name = f"{folder.resolve().name} {file.stem}".removesuffix(" log")
        about: Row = {"method": name, "flags": "", "config": {"n": 0, "seed": 0}}
        log = read_csv(file, ("step", "epoch", "phase"), "a run's log")
    else:
        about, log = run_folder.load_records(folder)
    found = {"settings": settings(about["flags"]), "log": log, "folder": folder}
    return about["config"] | about | found


def one_for_each_seed(rows: list[Row]) -> list[Row]:
    """Only different seeds are averaged. Another run of the same seed gets a series of its own."""
    groups: dict[tuple[str, ...], dict[object, Row]] = {}
    for row in sorted(rows, key=lambda row: bool(row.get("replaced"))):
        file = Path(row.get("checkpoint", ""))
        row["place"] = str(row.get("folder") or os.path.normpath(file.parent))
        columns = RUN if "log" in row else {*scores.IDENTITY} - {"checkpoint", "weights", "data"}
        same = (str(row.get(column) or "") for column in sorted(columns))
        groups.setdefault((file.name, *same), {})[row.get("weights") or row["place"]] = row
    for first, *others in (group.values() for group in groups.values()):
        for i, row in enumerate(others, start=2):
            row["apart"] = f"(run {i}{', replaced' * bool(row.get('replaced'))})"
            twin = f"has the seed of {first['place']}"
            note(f"warning: run {i}, {row['place']}, {twin}: not averaged")
    return [row for group in groups.values() for row in group.values()]


def at_start(row: Row) -> str:
    """The kind of a run's epoch 0."""
    return INITIAL if "--init" in row["settings"] else UNTRAINED


def is_mean(row: Row) -> bool:
    return bool(re.fullmatch("mean(_(natural|specialized|structured))?(_partial_.*)?", row["task"]))


def papers_vit(row: Row) -> str:
    """Its --arch, if it met Tiny-ImageNet as in the papers and any CIFAR-10 was of full size."""
    given = row["settings"]
    is_vit = given.get("--patch-size", "8") == "8" and int(row.get("image_size") or 64) == 64
    is_vit &= "--init" not in given
    is_tiny_imagenet = given.get("--data", "tiny-imagenet").startswith("tiny-imagenet")
    is_whole = row.get("task") != "cifar10" or int(row.get("test_images") or 5000) >= 5000
    return row.get("arch", "tiny") if is_vit and is_tiny_imagenet and is_whole else ""


def is_baseline(row: Row) -> bool:
    return int(row["n"]) == 0


def is_plain(row: Row) -> bool:
    return not row.get("deficit") and not row.get("layer")


def is_final(row: Row) -> bool:
    """Under any name but those of a run's other checkpoints."""
    others = r"(epoch|step)_\d+|best|last|stable|(best|final)_monitor.*|final_\d+_epochs"
    return not re.fullmatch(rf"({others})\.pt", scores.file_name(row))


def is_snapshot(row: Row) -> bool:
    return bool(re.fullmatch(r"(epoch|step)_\d+\.pt", scores.file_name(row)))


def trace_table(run: Row, estimator: str = "batch") -> list[Row]:
    path = run["folder"] / ("fisher.csv" if estimator == "batch" else f"fisher_{estimator}.csv")
    return read_csv(path, ("epoch", "trace"), "a Fisher table") if path.exists() else []


def is_collapsed(run: Row) -> bool:
    return has_collapsed(run["log"]) or has_collapsed(trace_table(run))


def selected_name(run: Row) -> str:
    """The file that fisher.py chose, if any."""
    is_chosen = (run["folder"] / run_folder.SELECTED).exists() and not is_collapsed(run)
    return run_folder.selected(run["folder"]).name if is_chosen else ""


def logged(run: Row, column: str, clock: str = "epoch") -> list[tuple[int, float]]:
    """(epoch or step, value), before any cooldown."""
    log = [row for row in run["log"] if row.get(column) and "cooldown" not in row["phase"]]
    where = f"{run['folder'] / 'log.csv'}, {column}"
    return [(int(number(row[clock], where)), number(row[column], where)) for row in log]
