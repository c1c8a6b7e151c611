"""TIFFs that are not plain 8-bit: any kind of number, any number of bands. tifffile reads them."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from small_data_ssl.cli import extra

logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # or a line for each such file

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
BITS, PHOTOMETRIC, DESCRIPTION, ORIENTATION, SAMPLES, FORMAT = 258, 262, 270, 274, 277, 339  # tags
COMPRESSION, NO_DATA = 259, 42113  # the second is GDAL's
USUAL_COMPRESSIONS = (1, 5, 8, 32773, 32946)  # none, LZW, Deflate, PackBits, and Deflate again
MOST_PIXELS, MOST_BYTES = 128_000_000, 2_000_000_000  # of one decoded image, in any format
FRAMES = "have several frames, of which only the first is used; if they are bands, give --bands"


def require_room(pixels: int, bytes_each: int) -> None:
    """Before any decoding, since a small file can hold a vast image."""
    if pixels > MOST_PIXELS or pixels * bytes_each > MOST_BYTES:
        raise ValueError(f"it is past the limit of {MOST_PIXELS:,} pixels or {MOST_BYTES:,} bytes")


def is_for_pillow(image: Any, has_bands: bool) -> bool:
    """Plain 8-bit, or the deep kind that Pillow reads right: simple grey."""
    tags, bits = image.tag_v2, max(image.tag_v2.get(BITS, (1,)))
    has_channels = has_bands or any(x in str(tags.get(DESCRIPTION)) for x in ("channels=", "SizeC"))
    is_array = '"shape"' in str(tags.get(DESCRIPTION))  # as tifffile writes one
    if image.is_animated and (has_channels or is_array):
        return False
    if bits <= 8:
        drops_bands = tags.get(SAMPLES, 1) > len(image.getbands())
        needs_bands = has_bands or tags.get(PHOTOMETRIC) in (0, 1)  # grey, and then some more
        return tags.get(FORMAT, (1,))[0] == 1 and not (drops_bands and needs_bands)
    is_grey = tags.get(PHOTOMETRIC) == 1 and tags.get(SAMPLES, 1) == 1 and NO_DATA not in tags
    is_right = image.mode[:4] == "I;16" or tags.prefix == b"II" and tags.get(FORMAT) in ((2,), (3,))
    return is_grey and is_right and tags.get(COMPRESSION, 1) in USUAL_COMPRESSIONS


def read_tiff(path: Path, has_bands: bool) -> tuple[np.ndarray, str]:
    """(height, width, bands), masked where there is no data, and what was lost of it."""
    tifffile, _ = (extra(name, f"{path}, no plain TIFF,") for name in ("tifffile", "imagecodecs"))
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        area = series.keyframe.imagewidth * series.keyframe.imagelength
        require_room(area, series.nbytes // area)
        page, axes, pixels = series.keyframe, series.axes, series.asarray()
        no_data, orientation = page.tags.valueof(NO_DATA), page.tags.valueof(ORIENTATION, 1)
    if axes == "QYX" and pixels.shape[2] < min(pixels.shape[:2]):  # an array, saved as it was
        axes = "YXS"
    bands = "CS" if {"C", "S"} & set(axes) or not has_bands else axes.replace("YX", "")
    kept = [axis for axis in axes if axis in "YX" + bands]
    remark = FRAMES if len(kept) < len(axes) else ""
    pixels = pixels[tuple(slice(None) if axis in kept else 0 for axis in axes)]
    pixels = np.moveaxis(pixels, (kept.index("Y"), kept.index("X")), (0, 1))
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    pixels = pixels[:: -1 if orientation in (3, 4, 7, 8) else 1]
    pixels = pixels[:, :: -1 if orientation in (2, 3, 6, 7) else 1]
    with np.errstate(over="ignore"):
        is_missing = pixels == float(str(no_data or "nan").replace(",", "."))
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        pixels = -pixels if pixels.dtype.kind == "f" else ~pixels
    has_alpha = set(page.extrasamples) & {1, 2} and pixels.shape[2] in (2, 4)
    if not has_bands and (has_alpha or page.photometric == tifffile.PHOTOMETRIC.RGB):
        if pixels.shape[2] not in (1, 3):
            remark = "have further bands, or an alpha, which are not used; --bands chooses others"
        colours = 3 if pixels.shape[2] > 2 else 1
        pixels, is_missing = pixels[..., :colours], is_missing[..., :colours]
    return np.ma.masked_array(pixels, is_missing) if is_missing.any() else pixels, remark
