"""Image files of any mode and size -> squares of RGB bytes."""

import errno
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from small_data_ssl.cli import InputError, extra, progress
from small_data_ssl.images import Reading, content_key, square
from small_data_ssl.own import copies, scales, tiffs
from small_data_ssl.tables import Row

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # colour profiles outgrow Pillow's 1 MB

File = Path | Image.Image | np.ndarray
Opener = Callable[[str], File]  # from an image's name
Decoded = Image.Image | np.ndarray  # 8-bit RGB; or deeper, (height, width, 1 or 3)


def write_pixels(
    path: Path, looks: Path, names: list[str], opener: Opener, title: str, how: Reading
) -> Row:
    """Write each readable image as 3 x size x size bytes, and its look to the file `looks`.

    The report has each image's key, their sizes, and the images that had a problem.
    """
    skipped: dict[str, str] = {}
    remarks: dict[str, list[str]] = {}
    deep: dict[str, list[tuple[int, str, scales.Extent]]] = {}  # by kind, with offset and name
    keys, thumbnails, sizes, size = [], [], Counter[tuple[int, int]](), how.size
    scaled = how._replace(scales=(used := dict(how.scales or {})))

    def first_look(name: str) -> tuple[Any, ...] | str:
        try:
            file = opener(name)
            content = file.read_bytes() if isinstance(file, Path) else file.tobytes()
            key = content_key(content)
            image, remark = read(file, how.bands, name)
            if isinstance(image, Image.Image):
                thumbnail = np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR))
                return key, image.size, thumbnail, remark, square(image, size), "8-bit", None
            small, thumbnail = (scales.resized(scales.as_floats(image), s) for s in (size, 16))
            thumbnail = np.broadcast_to(thumbnail, (16, 16, 3))
            extent = scales.extent(image, small)
            return key, image.shape[1::-1], thumbnail, remark, small, kind_of(image), extent
        except Exception as error:  # a damaged file can make a decoder raise almost anything
            is_the_files = getattr(error, "errno", None) in (None, errno.ENOENT, errno.EINVAL)
            if isinstance(error, InputError | MemoryError) or not is_the_files:
                raise
            return str(error)

    with open(path, "wb") as file, open(looks, "wb") as looks_file, ThreadPool() as pool:
        results = progress(pool.imap(first_look, names, 32), f"decoding {title}", total=len(names))
        for result, name in zip(results, names, strict=True):
            if isinstance(result, str):
                skipped[name] = result
                continue
            key, original_size, thumbnail, remark, pixels, kind, extent = result
            keys.append(key)
            sizes[original_size] += 1
            thumbnails.append(thumbnail)
            if len(thumbnails) == 1000:
                looks_file.write(copies.looks_of(thumbnails).tobytes())
                thumbnails.clear()
            if remark:
                remarks.setdefault(remark, []).append(name)
            if extent:  # it waits until the source's scale is known
                deep.setdefault(kind, []).append((file.tell(), name, extent))
            file.write(bytes(3 * size * size) if extent else pixels.tobytes())
        looks_file.write(copies.looks_of(thumbnails).tobytes())
        for kind, waiting in deep.items():
            low, high, method = used.setdefault(kind, scales.choose([e for _, _, e in waiting]))
            remark = f"are {kind}: {low:g} became black and {high:g} white ({method})"
            remarks[remark] = [name for _, name, _ in waiting]
            if beyond := [name for _, name, e in waiting if e.lowest > high or e.highest < low]:
                remarks["lie wholly outside that range, and so are blank"] = beyond
            for offset, name, _ in progress(waiting, f"scaling {title}"):
                file.seek(offset)
                file.write(square(as_rgb(opener, scaled, name, size), size).tobytes())
        file.flush()
        os.fsync(file.fileno())
    report = {"skipped": skipped, "remarks": remarks, "scales": used, "keys": keys}
    return report | {"sizes": sizes.most_common()}


def as_rgb(opener: Opener, how: Reading, name: str, size: int | None = None) -> Image.Image:
    image, _ = read(opener(name), how.bands, name)
    if isinstance(image, Image.Image):
        return image
    return scales.to_bytes(image, (how.scales or {})[kind_of(image)], size)


def kind_of(pixels: np.ndarray) -> str:
    return "floating-point" if pixels.dtype.kind == "f" else "whole numbers beyond a byte"


def read(file: File, bands: str | None, name: str) -> tuple[Decoded, str]:
    """An image, upright, and what was lost of it."""
    if isinstance(file, np.ndarray):
        return pick_bands(file, bands, name), ""
    try:
        with Image.open(file) if isinstance(file, Path) else file as image:
            if not isinstance(file, Path):
                return from_pillow(image, bands, name)
            tiffs.require_room(image.width * image.height, 1)
            if image.format == "PNG" and re.search("RGBA?;16", str(vars(image)["tile"])):
                codecs = extra("imagecodecs", f"{name}, a PNG of 16-bit colour,")
                pixels = codecs.png_decode(file.read_bytes())  # Pillow would drop the low byte
                if bands or (pixels[..., 3:] == 2**16 - 1).all():  # or it is laid on white
                    return pick_bands(pixels, bands or "0,1,2", name), ""
            if image.format != "TIFF" or tiffs.is_for_pillow(image, bool(bands)):
                return from_pillow(image, bands, name)
    except UnidentifiedImageError:
        if not (isinstance(file, Path) and file.read_bytes().startswith(tiffs.SIGNATURES)):
            raise
    pixels, remark = tiffs.read_tiff(file, bool(bands))
    return pick_bands(pixels, bands, name), remark


def from_pillow(image: Image.Image, bands: str | None, name: str) -> tuple[Decoded, str]:
    has_frames = getattr(image, "is_animated", False) and image.format != "MPO"  # a camera's JPEG
    remark, is_tiff = tiffs.FRAMES if has_frames else "", image.format == "TIFF"
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF" or (bands and image.mode in ("RGB", "RGBA", "LA", "CMYK")):
        return pick_bands(np.asarray(image), bands, name), remark
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if is_tiff and np.asarray(image)[..., 3].min() < 255:
            remark = "have an alpha band and are laid on white; if it is data, give --bands 0,1,2"
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("RGB")
    return pick_bands(np.asarray(image), bands, name) if bands else image, remark


def pick_bands(pixels: np.ndarray, bands: str | None, name: str) -> Decoded:
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    count = pixels.shape[2]
    chosen = [int(band) for band in bands.split(",")] if bands else list(range(count))
    if len(chosen) not in (1, 3) or max(chosen) >= count:
        flag = f"--bands, such as {min(2, count - 1)},{min(1, count - 1)},0. They count from 0"
        raise InputError(f"{name} has {count} bands; say which are red, green and blue with {flag}")
    pixels = pixels[..., chosen]
    if pixels.dtype not in (np.uint8, bool):
        return pixels
    pixels = np.ma.filled(pixels, 0) * np.uint8(255 if pixels.dtype == bool else 1)
    return Image.fromarray(pixels.repeat(3 // len(chosen), axis=2))
