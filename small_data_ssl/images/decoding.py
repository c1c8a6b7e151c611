"""Image files of any mode and size -> squares of RGB bytes."""

import os
import re
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from small_data_ssl.plumbing import progress


def write_pixels(
    path: Path, names: list[str], open_image: Callable[[str], Image.Image], size: int, title: str
) -> dict[str, Any]:
    """Write each readable image as 3 x size x size bytes, and report on those with a problem."""
    skipped: dict[str, str] = {}
    remarks: dict[str, list[str]] = {}
    deep: dict[str, list[tuple[int, str]]] = {}  # by kind of number: offset in the file, and name
    ranges: dict[str, tuple[float, float]] = {}

    def read(name: str) -> tuple[np.ndarray, str, str] | Exception:
        try:
            with open_image(name) as image:
                return fit(image, size)
        except Exception as error:  # a damaged file can make Pillow raise almost anything
            return error

    with open(path, "wb") as file, ThreadPool() as pool:
        results = progress(pool.imap(read, names, 32), f"decoding {title}", total=len(names))
        for result, name in zip(results, names, strict=True):
            if isinstance(result, Exception):
                skipped[name] = str(result)
                continue
            pixels, kind, remark = result
            if remark:
                remarks.setdefault(remark, []).append(name)
            if kind == "8-bit":
                file.write(pixels.tobytes())
                continue
            deep.setdefault(kind, []).append((file.tell(), name))
            low, high = ranges.get(kind, (np.inf, -np.inf))
            finite = pixels[np.isfinite(pixels)]
            ranges[kind] = float(finite.min(initial=low)), float(finite.max(initial=high))
            file.write(bytes(3 * size * size))
        # Deep grey images wait until their range is known. Scaling each one by its own range
        # would erase the differences in brightness between them.
        for kind, (low, high) in ranges.items():
            remark = f"are {kind} grey: {low:g} became black and {high:g} white"
            remarks[remark] = [name for _, name in deep[kind]]
            for offset, name in progress(deep[kind], f"scaling {title}"):
                with open_image(name) as image:
                    grey = (fit(image, size)[0] - low) / (high - low or 1)
                file.seek(offset)
                file.write(
                    3 * (255 * np.nan_to_num(grey).clip(0, 1)).round().astype("u1").tobytes()
                )
        file.flush()
        os.fsync(file.fileno())
    return {"skipped": skipped, "remarks": remarks}


def fit(image: Image.Image, size: int) -> tuple[np.ndarray, str, str]:
    """An image, upright and squashed to a square; its kind of number; and what was lost of it.

    The array is (3, S, S) uint8, or (S, S) float for grey images of more than 8 bits.
    """
    kind = {"I": "16- or 32-bit", "F": "floating-point"}.get(image.mode.split(";")[0], "8-bit")
    remark = ""
    if kind == "8-bit" and re.search(";16[BLN]", str(getattr(image, "tile", ""))):
        remark = "are 16-bit colour, of which Pillow reads only the high byte, so they may be dark"
    elif getattr(image, "is_animated", False) and image.format != "MPO":  # MPO: a camera's JPEG
        remark = "have several frames, of which only the first is used"
    image = ImageOps.exif_transpose(image)
    if kind != "8-bit":
        image = Image.fromarray(np.asarray(image, dtype=np.float32))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    else:
        image = image.convert("RGB")
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    return pixels.transpose(2, 0, 1) if kind == "8-bit" else pixels, kind, remark
