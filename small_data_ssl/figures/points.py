"""What each figure shows: probe tables and runs' logs -> points. charts.py draws them.

A figure is a function that yields one Point for each seed's measurement.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from typing import NamedTuple

from small_data_ssl.figures import worth
from small_data_ssl.plumbing import InputError, note, number, read_csv, read_text
from small_data_ssl.scoring import scores
from small_data_ssl.scoring.scores import Row
from small_data_ssl.training import former

STAND_INS = ("random", "pixels", "colour", "timm")  # their scores are levels across a panel
RUN = ("method", "n", "seed", "flags", "deficit")  # what makes two runs the same experiment
TWIN = ", untrained"
MARKS = (", closure", ", levels off with no hump")  # of a Fisher trace; they are vertical lines


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str


class Point(NamedTuple):
    panel: Panel
    series: str
    x: float | str | None  # None for a level across the panel
    y: float | None  # None for a vertical mark


class Results:
    """Probe tables and run folders. A run is a row too, with its `log` and its `folder`."""

    def __init__(self, paths: list[Path], score: str) -> None:
        if missing := [path for path in paths if not path.exists()]:
            raise InputError(f"{missing[0]} does not exist")
        paths, self.score = list({path.resolve(): path for path in paths}.values()), score
        self.runs = one_for_each_seed([read_run(path) for path in paths if path.is_dir()])
        rows = one_for_each_seed([row for p in paths if not p.is_dir() for row in read_scores(p)])
        # A bundle is shown by its means, where it has more than one task.
        bundles = {row.get("data") for row in rows if re.match(r"mean(_partial|$)", row["task"])}
        rows = [r for r in rows if r.get("data") not in bundles or r["task"].startswith("mean")]
        self.random = [row for row in rows if is_stand_in(row)]
        self.rows = [row for row in rows if not is_stand_in(row)]
        self.all = rows + self.runs
        self.cached: dict[tuple[object, ...], set[str]] = {}

    def varies(self, row: Row, *columns: str) -> set[str]:
        """The values in the last column, among the rows that equal this one in the others."""
        key = (columns, *(row.get(column) for column in columns[:-1]))
        if key not in self.cached:
            rows = (r for r in self.all if all(r.get(c) == row.get(c) for c in columns[:-1]))
            self.cached[key] = {str(r.get(columns[-1]) or "") for r in rows}
        return self.cached[key]

    def series(self, row: Row, but: str = "") -> str:
        """The method, and what tells this row from its others, so that only seeds are averaged.

        `but` is on the x axis.
        """
        shared = set.intersection(*map(set, map(split, self.varies(row, "method", "flags"))))
        own = [f for f in split(row.get("flags", "")) if f not in shared and f.split()[0] != but]
        if row.get("deficit") and but != "deficit":
            own.append(f"--deficit {row['deficit']}")
        if but != "n" and len(self.varies(row, "method", "n")) > 1:
            own.append(f"n={row['n']}")
        shape = ("arch", "image_size") if is_stand_in(row) else ()
        for column in ("pool", "data", *shape):
            if "task" in row and len(self.varies(row, "method", "task", "protocol", column)) > 1:
                own.append(f"{column}={row[column]}")
        return " ".join([row["method"], *own, *filter(None, [row.get("apart")])])

    def accuracy(self, row: Row, x_label: str, x: float | str | None, series: str) -> Point:
        y_label = f"accuracy, {self.score} epoch (%)"
        panel = Panel(f"{row['task']}, {row['protocol']}", x_label, y_label)
        return Point(panel, series, x, float(row[self.score]))

    def baselines(self, x_label: str) -> Iterator[Point]:
        for row in filter(is_plain, self.random):
            yield self.accuracy(row, x_label, None, self.series(row))


def is_stand_in(row: Row) -> bool:
    return row["method"].partition(":")[0] in STAND_INS


def read_scores(path: Path) -> list[Row]:
    """With one name in `data` for each set of images, however its path was typed."""
    rows = scores.read(path)
    names: dict[str, str] = {}
    for row in (row for row in rows if row.get("data")):
        typed, place = row["data"].rstrip("/\\") or "/", scores.location(row, "data", path)
        if place and place not in names:
            names[place] = row["data_path"] if typed in names.values() else typed
        row["data"] = names.get(place, typed)
    return rows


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


def read_run(folder: Path) -> Row:
    if not (folder / "run.json").exists():
        raise InputError(f"{folder} is no run's folder: it has no run.json")
    try:
        about = json.loads(read_text(folder / "run.json"))
    except ValueError as error:
        raise InputError(f"{folder / 'run.json'} is damaged; repeat the run's command") from error
    log = read_csv(folder / "log.csv", ("step", "epoch", "phase"), "a run's log")
    if former.is_former(about["method"], about["config"]) and "--pool" not in about["flags"]:
        about["apart"] = "(former defaults)"  # its flags are counted from those
    return about["config"] | about | {"log": log, "folder": folder}


def split(flags: str) -> list[str]:
    return re.split(r" (?=--)", flags) if flags else []


def is_plain(row: Row) -> bool:
    return not row.get("deficit") and not row.get("layer")


def is_final(row: Row) -> bool:
    """Under any name but those of a run's other checkpoints."""
    others = r"epoch_\d+|best|last|stable|(best|final)_monitor.*|final_\d+_epochs"
    return not re.fullmatch(rf"({others})\.pt", scores.file_name(row))


def is_snapshot(row: Row) -> bool:
    return scores.file_name(row).startswith("epoch_")


def readings(run: Row, column: str) -> list[tuple[int, float]]:
    """(epoch, value), before any cooldown."""
    log = [row for row in run["log"] if row.get(column) and "cooldown" not in row["phase"]]
    where = f"{run['folder'] / 'log.csv'}, {column}"
    return [(int(number(row["epoch"], where)), number(row[column], where)) for row in log]


def by_size(results: Results) -> Iterator[Point]:
    """Accuracy against the number of pretraining images: the data-efficiency curves."""
    for row in filter(is_final, filter(is_plain, results.rows)):
        yield results.accuracy(row, "images", int(row["n"]), results.series(row, but="n"))
    twins = (row for row in results.rows if is_plain(row) and row.get("epoch") == "0")
    levels = {}
    for row in twins:  # a seed has the same initial weights at every size
        point = results.accuracy(row, "images", None, results.series(row, but="n") + TWIN)
        levels[point.panel, point.series, row["seed"]] = point
    yield from levels.values()
    yield from results.baselines("images")


def bottleneck(results: Results) -> Iterator[Point]:
    yield from by_size(results)
    for run in results.runs:
        for _, knn in readings(run, "knn")[-1:]:
            yield Point(Panel("last kNN", "images", "%"), results.series(run, "n"), run["n"], knn)


def by_epoch(results: Results) -> Iterator[Point]:
    """Accuracy of a run's snapshots."""
    seen = set()
    for row in (r for r in results.rows if not r.get("layer") and (is_final(r) or is_snapshot(r))):
        point = results.accuracy(row, "epoch", int(row["epoch"]), results.series(row))
        if (key := (*point[:3], row["seed"])) not in seen:  # final.pt may be the last snapshot
            seen.add(key)
            yield point
    yield from results.baselines("epoch")


def before_and_after(results: Results) -> Iterator[Point]:
    """Each method's untrained encoder beside its trained one."""
    for row in filter(is_plain, results.rows):
        if is_final(row) or row["epoch"] == "0":
            series = "pretrained" if is_final(row) else "its own untrained encoder"
            if is_final(row) and len(results.varies(row, "method", "n")) > 1:
                series += f" on {row['n']} images"
            yield results.accuracy(row, "", results.series(row, but="n"), series)
    yield from results.baselines("")


def predictor(results: Results) -> Iterator[Point]:
    for row in filter(is_final, results.rows):
        depth = re.search(r"--predictor-depth (\d+)", row["flags"])
        series = results.series(row, but="--predictor-depth")
        yield results.accuracy(row, "predictor depth", int(depth[1]) if depth else 6, series)


def learning_rate(results: Results) -> Iterator[Point]:
    for run in results.runs:
        series, x_label = results.series(run, but="--lr"), "learning rate"
        cooling = [int(row["step"]) for row in run["log"] if row["phase"] == "cooldown"]
        earlier = [r for r in run["log"] if r["phase"] in ("warmup", "stable") and r["knn"]]
        if cooling and (knn := [r["knn"] for r in earlier if int(r["step"]) < cooling[0]]):
            panel = Panel("kNN at the selected checkpoint", x_label, "%")
            yield Point(panel, series, run["lr"], number(knn[-1], str(run["folder"])))
            panel = Panel("effective rank at the budget's end", x_label, "")
            yield Point(panel, series, run["lr"], readings(run, "effective_rank")[-1][1])


def logs(*columns: str) -> Callable[[Results], Iterator[Point]]:
    def figure(results: Results) -> Iterator[Point]:
        for column in columns:
            for run in results.runs:
                panel, series = Panel(column, "epoch", "%" * ("knn" in column)), results.series(run)
                yield from (Point(panel, series, *reading) for reading in readings(run, column))

    return figure


def peaks(results: Results) -> Iterator[Point]:
    """Each run's kNN on the Barlow thesis' curve, and how many of that curve's images it equals."""
    for run in (run for run in results.runs if readings(run, "knn")):
        series, last = results.series(run, but="n"), run["log"][-1]
        values = {series: worth.peak(readings(run, "knn"))}
        if last["phase"] == "cooldown" and last["knn"]:
            values[f"{series} after its cooldown"] = number(last["knn"], str(run["folder"]))
        for name, knn in values.items():
            yield Point(Panel("kNN", "images", "%"), name, run["n"], knn)
            if images := worth.barlow_images(knn):
                panel = Panel("what Barlow Twins needs for it", "images", "its images")
                yield Point(panel, name, run["n"], images)


def ends(results: Results) -> Iterator[Point]:
    """Where each run ended, as levels: the table to compare the course's exercises by."""
    for column in ("loss", "effective_rank", "teacher_entropy", "usage_entropy"):
        for run in results.runs:
            for _, value in readings(run, column)[-1:]:
                yield Point(Panel(column, "", "last epoch"), results.series(run), None, value)
    for row in results.rows:
        series = results.series(row) + (TWIN if row["epoch"] == "0" else "")
        yield results.accuracy(row, "", None, series)
    yield from results.baselines("")


def selection(results: Results) -> Iterator[Point]:
    """Each monitor relative to its own peak, at the largest size; and what the second one gains."""
    largest = max((run["n"] for run in results.runs), default=0)
    panel = Panel(f"the two monitors at n={largest}", "epoch", "% of its own peak")
    for run in (run for run in results.runs if run["n"] == largest):
        for column in ("knn", "monitor_knn"):
            peak = max((value for _, value in readings(run, column)), default=0) or 1
            yield from (Point(panel, column, e, 100 * v / peak) for e, v in readings(run, column))
    rows = {(row["checkpoint"], row["task"], row["protocol"]): row for row in results.rows}
    for (checkpoint, *rest), row in rows.items():
        if other := rows.get((checkpoint.removesuffix(".pt") + "_monitor.pt", rest[0], rest[1])):
            gain = float(other[results.score]) - float(row[results.score])
            panel = Panel(f"gain from selecting on {row['task']}", "images", "points")
            yield Point(panel, results.series(row, but="n"), int(row["n"]), gain)


def fisher(results: Results) -> Iterator[Point]:
    """The traces above the snapshots' accuracies, with each seed's closure marked on all."""
    points, closures = [], []
    estimators = {"fisher": "batch", "fisher_image": "image", "fisher_log": "log"}
    for name, estimator in estimators.items():
        panel = Panel(f"Fisher trace, {estimator} estimator", "epoch", "trace")
        for run in (run for run in results.runs if (run["folder"] / f"{name}.csv").exists()):
            table = read_csv(run["folder"] / f"{name}.csv", ("epoch", "trace"), "a Fisher table")
            for row in table:
                epoch, series = int(row["epoch"]), results.series(run)
                points.append(Point(panel, series, epoch, number(row["trace"], str(run["folder"]))))
                if name == "fisher" and row.get("closure") == "1":
                    closures.append((series + MARKS[0], epoch))
                elif name == "fisher" and row.get("levels_off") == "1":
                    closures.append((series + MARKS[1], epoch))
    points += by_epoch(results)
    yield from points
    for panel in dict.fromkeys(point.panel for point in points):
        yield from (Point(panel, series, epoch, None) for series, epoch in closures)


def deficits(results: Results) -> Iterator[Point]:
    for row in scores.with_sensitivity(results.rows):
        if row.get("sensitivity"):
            start, epochs = row["deficit"].split(":")
            panel = Panel(
                f"{row['task']}, {row['protocol']}", "first epoch of noise", "points lost"
            )
            series = f"{results.series(row, but='deficit')}, {epochs} epochs of noise"
            yield Point(panel, series, int(start), float(row["sensitivity"]))


def stage(row: Row, results: Results) -> str:
    """A run's one other checkpoint counts as the selected one. Several go by their names."""
    folder = row["checkpoint"].removesuffix(scores.file_name(row))
    others = {r["checkpoint"] for r in results.rows if not is_final(r)}
    is_alone = sum(other.startswith(folder) for other in others) == 1
    return "final" if is_final(row) else "selected" if is_alone else scores.file_name(row)


def layers(results: Results) -> Iterator[Point]:
    for row in (row for row in results.rows if row.get("layer")):
        series = f"{results.series(row)}, {stage(row, results)}"
        yield results.accuracy(row, "layer", int(row["layer"]), series)


def distillation(results: Results) -> Iterator[Point]:
    for row in results.rows:
        name, *changes = row["protocol"].split("+")
        if name in ("finetune", "distill"):
            weights = [change for change in changes if change.startswith(("weight=", "relative"))]
            start = "distilled" if name == "distill" else stage(row, results)
            protocol = "+".join(["fine-tuned", *(c for c in changes if c not in weights)])
            row = row | {"protocol": protocol}
            yield results.accuracy(row, "", "\n".join([start, *weights]), results.series(row))


def periods(results: Results) -> Iterator[Point]:
    """The critical-periods paper's four claims, in order, with two panels for each."""

    def about(claim: str, point: Point, where: str = "") -> Point:
        title = f"{claim}: {where or point.panel.title.partition(',')[0]}"
        return point._replace(panel=point.panel._replace(title=title))

    for point in fisher(results):
        if "batch estimator" in point.panel.title:
            yield about("1. Fisher trace", point, point.series.split()[0].rstrip(","))
    for point in sorted(deficits(results), key=lambda p: ("--final-lr" in p.series, p.x)):
        series = point.series.rpartition(", ")[0]
        x = f"{point.x}\n{'constant' if '--final-lr' in series else 'cosine'}"
        yield about("2. Deficit", point._replace(series=series, x=x))
    frozen, tuned = copy(results), copy(results)
    tuned.rows = [row for row in results.rows if re.match("finetune|distill", row["protocol"])]
    frozen.rows = [row for row in results.rows if is_plain(row) and row not in tuned.rows]
    yield from (about("3. Linear probe", point) for point in by_epoch(frozen))
    yield from (about("4. Fine-tuning", point) for point in distillation(tuned))


SPECTRUM = ("effective_rank", "participation_ratio", "top_eigenvalue_share")
FIGURES: dict[str, Callable[[Results], Iterator[Point]]] = {
    "curves": by_size,
    "verdict": by_size,  # with few-label scores, and sentences in place of the table
    "scores": before_and_after,
    "log": logs("loss", "knn", "effective_rank"),
    "health": logs("loss", "knn", "effective_rank", "teacher_entropy", "usage_entropy"),
    "ends": ends,
    # The Barlow thesis
    "lr": learning_rate,
    "overtraining": logs("knn", "effective_rank"),
    "selection": selection,
    "peaks": peaks,
    # The I-JEPA thesis
    "bottleneck": bottleneck,
    "predictor": predictor,
    "small": by_size,
    "snapshots": by_epoch,
    "augmentation": by_size,
    "updates": by_epoch,
    "diagnostics": logs("knn", "monitor_knn", *SPECTRUM, "cka", "ridge_gap"),
    "early-stopping": by_size,
    # The critical-periods paper
    "fisher": fisher,
    "deficits": deficits,
    "layers": layers,
    "distillation": distillation,
    "periods": periods,
}
