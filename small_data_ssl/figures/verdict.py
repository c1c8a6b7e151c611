"""What a table of few-label scores says: a short table, and plain sentences computed from it."""

import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from small_data_ssl.figures.points import TWIN, Results, is_final
from small_data_ssl.plumbing import InputError
from small_data_ssl.scoring.scores import Row


@dataclass
class Entry:
    """One encoder, under one number of shots: a row for each seed."""

    name: str
    rows: list[Row]

    def mean(self, column: str = "last") -> float:
        return fmean(float(row[column]) for row in self.rows)

    @property
    def noise(self) -> float:
        """The seeds' range, or two standard errors from the test images and the draws, if more."""
        scores, share = [float(row["last"]) for row in self.rows], self.mean() / 100
        draws = re.search(r"draws=(\d+)", self.rows[0]["protocol"])
        variance = 100**2 * share * (1 - share) / self.mean("test_images")
        variance += self.mean("spread") ** 2 / (int(draws[1]) if draws else 1)
        return max(max(scores) - min(scores), 2 * variance**0.5)

    def lead(self, other: "Entry") -> tuple[float, float]:
        return self.mean() - other.mean(), max(self.noise, other.noise)


def entries(results: Results) -> dict[int, dict[str, Entry]]:
    found: dict[int, dict[str, Entry]] = defaultdict(dict)
    for row in (row for row in results.rows + results.random if row.get("shots")):
        name = results.series(row, but="n")
        if row in results.rows and is_final(row):
            name += f", {row['n']} images"
        elif row in results.rows and row["epoch"] == "0":
            name += TWIN
        elif row in results.rows:
            continue
        found[int(row["shots"])].setdefault(name, Entry(name, [])).rows.append(row)
    if not found:
        raise InputError("a verdict needs the rows of probe.py --shots")
    if len({e.rows[0].get("data") for each in found.values() for e in each.values()}) > 1:
        raise InputError("a verdict is about one data set, and these rows are of several")
    return dict(sorted(found.items()))


def table(by_shots: dict[int, dict[str, Entry]]) -> list[str]:
    most = by_shots[max(by_shots)]
    width = max(map(len, most))
    lines = ["Accuracy in percent +- its noise, and (balanced accuracy)", ""]
    lines.append(" " * width + "".join(f"{f'{shots} labels a class':>23}" for shots in by_shots))
    for name in sorted(most, key=lambda name: -most[name].mean()):
        cells = [
            f"{e.mean():.1f} +- {e.noise:.1f} ({e.mean('balanced'):.1f})" if e else ""
            for e in (each.get(name) for each in by_shots.values())
        ]
        lines.append(name.ljust(width) + "".join(f"{cell:>23}" for cell in cells))
    return lines


def compare(lead: float, noise: float, other: str) -> str:
    if abs(lead) <= noise:
        return f"level with {other} ({lead:+.1f} points, within the noise of {noise:.1f})"
    return f"{abs(lead):.1f} points {'above' if lead > 0 else 'below'} {other}"


def sentences(shots: int, found: dict[str, Entry]) -> list[str]:
    ranked = sorted(found.values(), key=lambda entry: -entry.mean())
    best, row = ranked[0], ranked[0].rows[0]
    said = [f"Use {best.name}: with {shots} labels a class it scores {best.mean():.1f}%."]
    if len(ranked) > 1:
        said[0] += f" That is {compare(*best.lead(ranked[1]), ranked[1].name)}."
    fairest = max(ranked, key=lambda entry: entry.mean("balanced"))
    if fairest.mean("balanced") > best.mean("balanced") + best.noise:
        said.append(f"If rare classes matter, {fairest.name} has the best balanced accuracy.")
    if not any(name.startswith("timm:") for name in found):
        said.append("No pretrained model was scored, and one may do better.")
    if trained := [entry for entry in ranked if entry.name.endswith(" images")]:
        method = trained[0].name.rpartition(", ")[0]
        curve = [entry for entry in trained if entry.name.rpartition(", ")[0] == method]
        *smaller, full = sorted(curve, key=lambda entry: entry.mean("n"))
        rivals = [name for name in (method + TWIN, "colour") if name in found]
        if gaps := [compare(*full.lead(found[name]), name) for name in rivals]:
            said.append(f"Pretraining on your images ({full.name}) ends {', and '.join(gaps)}.")
        if smaller:
            gain, noise = full.lead(smaller[-1])
            step = f"from {smaller[-1].mean('n'):.0f} to {full.mean('n'):.0f} images it moves"
            step += f" {gain:+.1f} points, and its noise is {noise:.1f}"
            if gain > noise:
                said.append(f"The curve is still rising: {step}. More images should help.")
            else:
                said.append(f"The curve is not rising by more than its noise: {step}.")
    words = ["python", "probe.py", row["checkpoint"], "--data", row["data"]]
    for name, value in re.findall(r"\+(label-column|bands)=([^+]+)", row["protocol"]):
        words += [f"--{name}", value]
    if row["method"] in ("colour", "pixels"):
        words += ["--image-size", row["image_size"]]
    command = shlex.join([*words, "--predict", "NEW_IMAGES", "--out", "labels.csv"])
    return [*said, "To label new images:", f"  {command}"]


def verdict(results: Results) -> str:
    by_shots = entries(results)
    return "\n".join([*table(by_shots), "", *sentences(max(by_shots), by_shots[max(by_shots)])])
