"""Where a curve of Fisher information peaks, and where the critical period closes.

The critical-periods paper (section 4.2) says that the period closes when the slope has stayed under
a tolerance for p readings. It gives no numbers, so all of those here are our choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rule:
    """In shares of the peak and of the run, so it suits any loss and any number of readings."""

    tolerance: float = 0.05  # flat: changing by less than this share of the peak in 10% of the run
    drop: float = 0.2  # past the peak: lower than it by this share, or a broad top would be flat
    patience: int | None = None  # p; otherwise 5% of the readings, and at least 3


def smooth(epochs: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Height and slope at each reading, of a line through the nearest tenth of them, at least 3."""
    reach, fits = max(1, len(epochs) // 20), []
    for i in range(len(epochs)):
        first = max(0, min(i - reach, len(epochs) - 2 * reach - 1))
        near = slice(first, first + 2 * reach + 1)
        fits.append(np.polyfit(epochs[near] - epochs[i], values[near], 1))
    slopes, heights = np.array(fits).T
    return heights, slopes


def find(
    epochs: Sequence[int], values: Sequence[float], rule: Rule
) -> tuple[int | None, int | None]:
    """The epochs of the peak and of closure, the first of p flat readings. None if there is none.

    Epoch 0 does not count: an untrained network's gradient is often large, and gone in a few steps.
    """
    x, y = np.array(epochs), np.array(values)
    x, y = x[x > 0], y[x > 0]
    if len(x) < 3:
        return None, None
    heights, slopes = smooth(x, y)
    peak = int(heights.argmax())
    is_flat = np.abs(slopes) * x[-1] / 10 < rule.tolerance * heights[peak]
    is_flat &= heights <= (1 - rule.drop) * heights[peak]
    p = rule.patience or max(3, len(x) // 20)
    closures = (i for i in range(peak, len(x) - p + 1) if is_flat[i : i + p].all())
    return int(x[peak]), next((int(x[i]) for i in closures), None)
