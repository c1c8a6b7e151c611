"""Where a curve of Fisher information peaks, and where the critical period closes.

The critical-periods paper (section 4.2) says that the period closes when the slope has stayed under
a tolerance for p readings. It gives no numbers, so all of those here are our choice.

An untrained network's gradient is large, and fades over some epochs. That start-up is not the
paper's hump, which has to rise first. Traces span orders of magnitude, so we work on logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Rule:
    """In shares of the hump and of the run, so it suits any loss and any number of readings."""

    tolerance: float = 0.05  # flat: changing by less than this share of the hump in 10% of the run
    drop: float = 0.2  # a hump rises by this share, and falls by it: a broad top is no level
    patience: int | None = None  # p; otherwise 5% of the readings, and at least 3


class Shape(NamedTuple):
    peak: int | None = None  # the epoch of the hump, if the trace ever rises
    level: int | None = None  # where it levels off. After a hump, that is the paper's closure
    only_falls: bool = False


def smooth(epochs: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Height and slope at each reading, of a line through the nearest tenth of them, at least 3."""
    reach, fits = max(1, len(epochs) // 20), []
    for i in range(len(epochs)):
        first = max(0, min(i - reach, len(epochs) - 2 * reach - 1))
        near = slice(first, first + 2 * reach + 1)
        fits.append(np.polyfit(epochs[near] - epochs[i], values[near], 1))
    slopes, heights = np.array(fits).T
    return heights, slopes


def noise_of(logs: np.ndarray) -> float:
    """One reading's standard deviation, from how far readings lie from their neighbours' mean."""
    if len(logs) < 8:
        return 0  # with so few, a bend cannot be told from noise
    return float(np.median(np.abs(np.diff(logs, 2)))) / (0.6745 * math.sqrt(6))


def hump(logs: np.ndarray, least_rise: float) -> tuple[int, float] | None:
    """The place and height of the top after the surest rise, if noise cannot explain that rise.

    A brief hump shows in means of few readings, and a noisy one in means of many, so try three.
    """
    spread = 2 * math.sqrt(2 * math.log(len(logs))) + 0.8  # noise alone rarely spans this many sd
    found, surest = None, spread * noise_of(logs)
    for width in (max(1, len(logs) // parts) for parts in (100, 30, 10)):
        means = np.convolve(logs, np.ones(width) / width, "valid")
        rises = means - np.minimum.accumulate(means)  # above the lowest point so far
        if rises.max() > math.log1p(least_rise) and rises.max() * math.sqrt(width) > surest:
            surest, trough = rises.max() * math.sqrt(width), means[: rises.argmax()].argmin()
            top = trough + means[trough:].argmax()
            found = int(top) + width // 2, math.exp(means[top])
    return found


def describe(epochs: Sequence[int], values: Sequence[float], rule: Rule) -> Shape:
    """It levels off at the first of p flat readings in a row, well below its top."""
    x, y = np.array(epochs), np.array(values)
    x, logs = x[x > 0], np.log(y[x > 0].clip(min=1e-300))
    if len(x) < 3:
        return Shape()
    heights, slopes = smooth(x, logs)
    heights, tenth, window = np.exp(heights), x[-1] / 10, 2 * max(1, len(x) // 20) + 1
    noise, first = noise_of(logs), logs[: max(1, len(x) // 100)]

    def levels(top: float, scale: float) -> list[int]:
        error = noise / (math.sqrt(window) * x[:window].std())  # a slope within noise is flat too
        most = np.maximum(rule.tolerance * scale / (heights * tenth), 2.5 * error)
        is_level = (np.abs(slopes) < most) & (heights <= (1 - rule.drop) * top)
        p = rule.patience or max(3, len(x) // 20)
        return [i for i in range(len(x) - p + 1) if is_level[i : i + p].all()]

    if found := hump(logs, rule.drop):
        peak, top = found
        top = min(top, heights[peak:].max())  # or one high reading would put its own place below it
        return Shape(int(x[peak]), next((int(x[i]) for i in levels(top, top) if i >= peak), None))
    top, scale = math.exp(first.mean()), heights[x > tenth].max()  # the start-up sets no scale
    if heights[-1] > top * min(1 - rule.drop, math.exp(-4 * noise / math.sqrt(len(first)))):
        return Shape()
    # A hump that the start-up hides leaves a shelf. It is no level, as most of it is yet to fall.
    lasting = (i for i in levels(top, scale) if heights[i] - heights[i:].min() < scale / 2)
    return Shape(None, next((int(x[i]) for i in lasting), None), only_falls=True)


def verdict(shape: Shape, readings: int, rule: Rule) -> str:
    where = f"epoch {shape.level}, by our tolerance of {rule.tolerance}"
    if shape.peak is not None and shape.level is not None:
        return f"peak: epoch {shape.peak}\nclosure: {where}"
    if shape.peak is not None:
        return f"peak: epoch {shape.peak}\nthe critical period has not closed"
    if shape.only_falls and shape.level is not None:
        return f"the trace only falls, so it has no peak and no closure\nit levels off at {where}"
    if shape.only_falls:
        return "the trace only falls, so it has no peak, and it has not levelled off"
    if readings < 3:
        return "too few points to find a peak"
    return "the trace neither rises nor falls by more than its noise"
