"""Images of more than 8 bits -> bytes, by one scale for the whole source.

Scaling each image by its own range would erase the differences in brightness between them.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from PIL import Image


class Scale(NamedTuple):
    low: float  # becomes black
    high: float  # becomes white
    how: str  # "whole range", "without outliers" or "high byte"


class Extent(NamedTuple):
    """What one image says about the scale."""

    lowest: float  # of the resized image
    highest: float
    low: float  # of the original, without lone pixels and no-data values
    high: float
    is_16_bit_colour: bool


def as_floats(pixels: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ma.filled(pixels.astype(np.float32), np.nan)


def resized(pixels: np.ndarray, size: int) -> np.ndarray:
    """Floats (H, W, bands) -> (size, size, bands)."""
    bands = (Image.fromarray(np.ascontiguousarray(band)) for band in pixels.transpose(2, 0, 1))
    small = (band.resize((size, size), Image.Resampling.BILINEAR) for band in bands)
    return np.dstack([*map(np.asarray, small)])


def limits(x: np.ndarray) -> tuple[float, float]:
    finite = x[np.isfinite(x)]
    return float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))


def extent(pixels: np.ndarray, small: np.ndarray) -> Extent:
    x = as_floats(pixels)
    # An undeclared no-data value, such as -9999, stands further from the rest than the rest spans.
    lowest, highest = limits(x)
    low, high = limits(x[(x > lowest) & (x < highest)])
    for value, gap in ((lowest, low - lowest), (highest, highest - high)):
        if value != 0 and 0 < high - low < gap:
            x[x == value] = np.nan
    # A hot or a dead pixel is alone. What is real fills a square of two by two.
    corners = [x[:-1, :-1], x[:-1, 1:], x[1:, :-1], x[1:, 1:]] if min(x.shape[:2]) > 1 else [x]
    low, high = limits(reduce(np.maximum, corners))[0], limits(reduce(np.minimum, corners))[1]
    return Extent(*limits(small), low, high, pixels.dtype.str[1:] == "u2" and x.shape[2] == 3)


def choose(extents: list[Extent]) -> Scale:
    """From the lowest value to the highest, unless outliers would take most of that range."""
    lowest, highest = min(e.lowest for e in extents), max(e.highest for e in extents)
    lows, highs = sorted(e.low for e in extents), sorted((e.high for e in extents), reverse=True)
    odd = min(len(extents) // 10, 1 + len(extents) // 100)  # a few whole images may be outliers too
    if (span := highs[odd] - lows[odd]) <= 0 or not np.isfinite(span):
        lowest, highest = (lowest, highest) if lowest <= highest else (0, 1)  # or all is no data
        return Scale(lowest, highest, "whole range")
    floor, ceiling = lows[odd] - span, highs[odd] + span
    if span > 2**15 and all(e.is_16_bit_colour for e in extents):  # photographs, as they are meant
        return Scale(0, 2**16 - 1, "high byte")
    if floor <= lowest and highest <= ceiling:
        return Scale(lowest, highest, "whole range")
    low, high = min(x for x in lows if x >= floor), max(x for x in highs if x <= ceiling)
    return Scale(low, high, "without outliers")


def to_bytes(pixels: np.ndarray, scale: Scale, size: int | None = None) -> Image.Image:
    """RGB. Where there is no data, it is black."""
    low, high, how = scale
    x = as_floats(pixels)
    if how == "high byte":
        x = np.nan_to_num(x // 256).clip(0, 255)
    else:
        x = x.clip(low, high) if how == "without outliers" else x
        x = ((resized(x, size) if size else x) - low) / (high - low or 1)
        x = (255 * np.nan_to_num(x).clip(0, 1)).round()
    return Image.fromarray(x.repeat(3 // x.shape[2], axis=2).astype(np.uint8))
