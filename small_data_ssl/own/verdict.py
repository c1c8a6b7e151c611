"""What a table of few-label scores says: a short table, and plain sentences computed from it."""

import json
import math
import shlex
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from small_data_ssl.cli import InputError
from small_data_ssl.figures.results import (
    INITIAL,
    UNTRAINED,
    Results,
    Series,
    at_start,
    is_baseline,
    is_final,
    margin,
)
from small_data_ssl.own import check
from small_data_ssl.tables import Row


@dataclass
class Entry:
    """One encoder, under one number of shots: a row for each seed."""

    series: Series
    n: int  # the images that it learned from: 0 for a baseline, and for an untrained encoder
    rows: list[Row]

    @property
    def name(self) -> str:
        return f"{self.series.label}, {self.n} images" if self.n else self.series.label

    def mean(self, column: str = "last") -> float:
        return float(np.mean([float(row[column]) for row in self.rows]))

    def parts(self, column: str) -> np.ndarray:
        return np.mean([json.loads(row[column]) for row in self.rows], axis=0)

    @property
    def count(self) -> int:
        """How many test images are independent of each other."""
        return int(self.rows[0].get("test_families") or self.rows[0]["test_images"])

    @property
    def seeds_range(self) -> float:
        return float(np.ptp([float(row["last"]) for row in self.rows]))

    @property
    def noise(self) -> float:
        """The seeds' range, or two standard errors from the test images and the draws, if more."""
        of_draws = self.mean("spread") ** 2 / int(changes(self.rows[0]).get("draws") or 1)
        return max(self.seeds_range, 2 * (variance(self.mean(), self.count) + of_draws) ** 0.5)

    def has(self, column: str) -> bool:
        return all(row.get(column) for row in self.rows)


def changes(row: Row) -> dict[str, str]:
    """What a row's protocol says of `draws`, `bands` and the like."""
    return dict(change.partition("=")[::2] for change in row["changes"])


def reading_flags(row: Row) -> list[str]:
    given = changes(row)
    names = (name for name in ("label-column", "bands", "group-column") if name in given)
    return [word for name in names for word in (f"--{name}", given[name])]


def variance(percent: float, count: float) -> float:
    """An accuracy's variance. For few images, add two right and two wrong (Agresti and Coull)."""
    percent = (percent * count + 200) / (count + 4)
    return percent * (100 - percent) / (count + 4)


def lead(a: Entry, b: Entry) -> tuple[float, float]:
    """a's lead over b, and its margin. Both had the same test images and draws, so it is paired.

    The margin is never under the seeds' range. Nor is it under three test images, because two
    encoders that agree on every image here could still differ by that much.
    """
    gap = a.mean() - b.mean()
    columns = "by_fold", "by_draw"
    if not all(entry.has(column) for entry in (a, b) for column in columns):
        return gap, math.hypot(a.noise, b.noise)  # these rows cannot be paired
    paired = math.hypot(*(margin((a.parts(c) - b.parts(c)).tolist()) for c in columns))
    return gap, min(100, max(paired, a.seeds_range, b.seeds_range, 300 / a.count))


def entries(results: Results, rows: list[Row]) -> dict[int, dict[str, Entry]]:
    found: dict[int, dict[str, Entry]] = defaultdict(dict)
    for row in rows:
        series = results.series(row, but="n")
        if is_baseline(row) or is_final(row):
            entry = Entry(series, int(row["n"]), [])
        elif row["epoch"] == "0":
            entry = Entry(series._replace(kind=at_start(row)), 0, [])
        else:
            continue
        found[int(row["shots"])].setdefault(entry.name, entry).rows.append(row)
    return dict(sorted(found.items()))


def table(by_shots: dict[int, dict[str, Entry]]) -> list[str]:
    most = by_shots[max(by_shots)]
    width = max(map(len, most))
    lines = ["Accuracy in percent +- its noise, and (balanced accuracy)", ""]
    lines.append(" " * width + "".join(f"{f'{shots} labels a class':>23}" for shots in by_shots))
    if is_crossed := all(entry.has("cross_validated") for entry in most.values()):
        lines[-1] += f"{'cross-validated':>18}"
    for name in sorted(most, key=lambda name: -most[name].mean()):
        cells = [
            f"{e.mean():.1f} +- {e.noise:.1f} ({e.mean('balanced'):.1f})" if e else ""
            for e in (each.get(name) for each in by_shots.values())
        ]
        lines.append(name.ljust(width) + "".join(f"{cell:>23}" for cell in cells))
        lines[-1] += f"{most[name].mean('cross_validated'):>18.1f}" if is_crossed else ""
    return lines


def compare(a: Entry, b: Entry) -> str:
    gap, within = lead(a, b)
    if abs(gap) <= within:
        return f"level with {b.name} ({gap:+.1f} +- {within:.1f} points)"
    return f"{abs(gap):.1f} points {'above' if gap > 0 else 'below'} {b.name}"


def images_or_training(full: Entry, smaller: Entry) -> list[str]:
    """The two have the same flags. Only with --steps among them do they have the same updates."""
    if not (steps := full.rows[0]["settings"].get("--steps")):
        return ["The larger sizes also had more updates, so this cannot say what images are worth."]
    gain, within = lead(full, smaller)
    step = f"from {smaller.n} to {full.n} images it moves {gain:+.1f} +- {within:.1f} points"
    start = "More images would help" if gain > within else "No gain from more images shows"
    said = [f"{start}: with {steps} updates each, {step}."]
    if np.mean([row.get("rising") == "1" for row in full.rows]) >= 0.5:
        cure = "may help as well" if gain > within else "is the likelier cure"
        said.append(f"More training {cure}: at {full.n} images, the kNN was still rising.")
    return said


def doubts(found: dict[str, Entry]) -> list[str]:
    """Reasons not to trust the test scores at all."""
    best, said = max(found.values(), key=Entry.mean), []
    if best.has("constant_guess") and best.mean() - best.noise <= best.mean("constant_guess"):
        said.append(f"No encoder beats the constant guess: the best scores {best.mean():.1f}%")
        said[-1] += (
            f" +- {best.noise:.1f}, with a balanced accuracy of {best.mean('balanced'):.1f}%."
        )
    if all(entry.has("cross_validated") for entry in found.values()):
        crossed = max(entry.mean("cross_validated") for entry in found.values())
        noise = math.hypot(best.noise, 2 * variance(crossed, best.mean("cross_families")) ** 0.5)
        if abs(crossed - best.mean()) > max(10, 1.5 * noise):
            what = f"the best score is {best.mean():.1f}% on the test images, but {crossed:.1f}%"
            return [
                *said,
                f"With as many labels, {what} in cross-validation on the training images.",
            ]
        if said:
            said.append(f"Cross-validation on the training images gives {crossed:.1f}% at best,")
            said[-1] += " so the classes may also be too uneven or too hard for these encoders."
    return said


def distrust(reasons: list[str], row: Row) -> list[str]:
    words = ["python", "prepare.py", row["data"], *reading_flags(row), "--table", "checked.csv"]
    start = "Do not trust these scores. The test set is the problem: it cannot rank the encoders."
    return [start, *reasons, "To see what was read, image by image:", f"  {shlex.join(words)}"]


def sentences(shots: int, found: dict[str, Entry]) -> list[str]:
    ranked = sorted(found.values(), key=lambda entry: -entry.mean())
    best = ranked[0]
    said = [f"Use {best.name}: with {shots} labels a class it scores {best.mean():.1f}%."]
    if len(ranked) > 1:
        said[0] += f" That is {compare(best, ranked[1])}."
    fairest = max(ranked, key=lambda entry: entry.mean("balanced"))
    if fairest.mean("balanced") > best.mean("balanced") + best.noise:
        said.append(f"If rare classes matter, {fairest.name} has the best balanced accuracy.")
    if not any(entry.series.method.startswith("timm:") for entry in ranked):
        said.append("No pretrained model was scored, and one may do better.")
    if trained := [entry for entry in ranked if entry.n]:
        series = trained[0].series
        *smaller, full = sorted((e for e in trained if e.series == series), key=lambda e: e.n)
        rivals = [series._replace(kind=kind) for kind in (UNTRAINED, INITIAL)]
        rivals += [Series("colour"), Series("patches")]
        if gaps := [compare(full, entry) for entry in ranked if entry.series in rivals]:
            said.append(f"Pretraining on your images ({full.name}) ends {'; '.join(gaps)}.")
        said += images_or_training(full, smaller[-1]) if smaller else []
    return [*said, "To label new images:", f"  {command(best)}"]


def command(entry: Entry) -> str:
    """The command that labels new images with the very encoder that was scored."""
    row, flags = entry.rows[0], Row()
    if not row["method"].startswith("timm:"):
        flags |= {"image-size": row.get("image_size"), "pool": row.get("pool")}
    if row["method"] in ("random", "patches"):
        flags |= {"arch": row.get("arch"), "seed": row["seed"]}
        flags["patch-size"] = row["settings"].get("--patch-size")
    elif row["n"] == "0" and row.get("arch") == "small":  # a plain file does not record its heads
        flags["arch"] = "small"
    words = ["python", "probe.py", row["checkpoint"], "--data", row["data"], *reading_flags(row)]
    words += [word for name, value in flags.items() if value for word in (f"--{name}", value)]
    return shlex.join([*words, "--predict", "NEW_IMAGES", "--out", "labels.csv"])


def verdict(results: Results) -> str:
    """One verdict for each set of test images and way of scoring. Replaced weights are left out."""
    groups, parts = defaultdict(list), []
    for row in (row for row in results.tasks if row.get("shots") and not row.get("replaced")):
        how = [change for change in row["changes"] if not change.startswith("shots=")]
        groups[(row["test"], row["task"], *how)].append(row)
    for (_, *name), rows in groups.items():
        if by_shots := entries(results, rows):
            heading = [f"# {', '.join(name)}", ""] if len(groups) > 1 else []
            found, last = by_shots[max(by_shots)], rows[-1]
            opening = [*check.sentences(last), ""] if last.get("constant_guess") else []
            reasons = doubts(found)
            said = distrust(reasons, last) if reasons else sentences(max(by_shots), found)
            parts.append("\n".join([*heading, *opening, *table(by_shots), "", *said]))
    if not parts:
        raise InputError("a verdict needs the rows of probe.py --shots")
    return "\n\n".join(parts)
