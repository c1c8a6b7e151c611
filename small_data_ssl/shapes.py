"""`shapes`: a generated, labelled set of ten classes, for the demo and the tests."""

import zlib

import numpy as np
from PIL import Image


def draw_shapes(name: str) -> Image.Image:
    """A disc or a triangle, filled with one of five patterns: the name's last digit says which.

    Tints, place, size, turn and the pattern's period and phase are random, so the average image
    of every class is much the same, and a random encoder finds little to separate them by.
    """
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    is_triangle, pattern = divmod(int(name[-1]), 5)
    y, x = np.mgrid[:64, :64] - rng.uniform(26, 38, (2, 1, 1))
    radius, angle = np.hypot(x, y), np.arctan2(y, x) + rng.uniform(-0.3, 0.3)
    if is_triangle:  # the distance to the nearest of three sides, scaled to cover as much as a disc
        sides = np.pi / 2 + 2 * np.pi / 3 * np.arange(3)[:, None, None]
        inside = (radius * np.cos(angle - sides)).max(axis=0) / 0.78
    else:
        inside = radius
    frequency = 2 * np.pi / rng.uniform(8, 14)

    def wave(position: np.ndarray) -> np.ndarray:
        return np.sin(frequency * position + rng.uniform(0, 2 * np.pi))

    rows, columns, rings = wave(y), wave(x), wave(radius)
    fill = (rows, columns, 2 * rows * columns, rows + columns, rings)[pattern].clip(-1, 1)
    # Faint tints only. Strong ones tell images apart so easily that DINO learns nothing else.
    tints = rng.uniform(-0.06, 0.06, (4, 3))
    dark, light, left, right = np.array([[0.1], [0.9], [0.5], [0.5]]) + tints
    shape = dark + (light - dark) * (fill[..., None] + 1) / 2
    background = left + (right - left) * np.linspace(0, 1, 64)[:, None]
    cover = (rng.uniform(22, 30) - inside).clip(0, 1)[..., None]  # soft over one pixel
    image = cover * shape + (1 - cover) * background + rng.normal(0, 0.03, (64, 64, 3))
    return Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8))
