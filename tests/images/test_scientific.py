"""TIFFs of every kind of number and band, and the one scale that turns a source into bytes."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load, save
from PIL import Image

from small_data_ssl.cli import InputError

tifffile = pytest.importorskip("tifffile")

RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))
COLOUR = np.stack([RAMP, RAMP.T, 1 - RAMP])
RGB = {"photometric": "rgb"}


def write(pixels, name="x", **options):
    Path("set").mkdir(exist_ok=True)
    tifffile.imwrite(f"set/{name}.tif", pixels, **options)


def read(**reading):
    return load("set", 32, **reading)["train"].pixels.numpy() / 255


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        ((3000 * RAMP - 900).astype("i2"), {"byteorder": ">", "compression": "zlib"}),
        (RAMP.astype("f4"), {"byteorder": ">", "compression": "zlib"}),
        ((60000 * (1 - RAMP)).astype("u2"), {"photometric": "miniswhite"}),
        ((250 * RAMP - 125).astype("i1"), {}),
        ((4e9 * RAMP).astype("u4"), {}),
        (RAMP, {}),
        ((900 * RAMP).astype("u2"), {"compression": "lzw"}),
        ((900 * RAMP.T[::-1]).astype("u2"), {"extratags": [(274, "H", 1, 6, True)]}),
    ],
)
def test_grey(pixels, options):
    write(pixels, **options)
    assert np.abs(read() - RAMP).max() < 0.01


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        ((4095 * COLOUR.transpose(1, 2, 0)).astype("u2"), RGB),
        ((65535 * COLOUR).astype("u2"), RGB | {"planarconfig": "separate"}),
        (COLOUR.transpose(1, 2, 0).astype("f4"), RGB),
        ((4095 * COLOUR).astype("u2"), {"imagej": True, "metadata": {"axes": "CYX"}}),
        ((255 * COLOUR).astype("u1"), {"imagej": True, "metadata": {"axes": "CYX"}}),
        ((255 * COLOUR).astype("u1"), {"photometric": "minisblack", "planarconfig": "separate"}),
    ],
)
def test_colour(pixels, options):
    write(pixels, **options)
    assert np.abs(read() - COLOUR).max() < 0.01


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("form", ["separate", "contig", "array"])
def test_many_bands_need_bands(form, dtype):
    pixels = np.random.RandomState(0).rand(13, 32, 32)
    pixels[[3, 2, 1]] = COLOUR
    pixels = pixels if form == "separate" else pixels.transpose(1, 2, 0)
    options = {"photometric": "minisblack", "planarconfig": None if form == "array" else form}
    write((255 * pixels).round().astype(dtype), **options)
    for bands in (None, "0,1,13"):
        with pytest.raises(InputError, match="x.tif has 13 bands.*--bands"):
            read(bands=bands)
    assert np.abs(read(bands="3,2,1") - COLOUR).max() < 0.01
    assert np.abs(read(bands="3") - RAMP).max() < 0.01


def test_a_fourth_band_that_is_tagged_as_alpha_is_laid_on_white_with_a_warning(capsys):
    pixels = np.dstack([*COLOUR, 0 * RAMP])
    write((255 * pixels).astype("u1"), **RGB, extrasamples=["unassalpha"])
    assert (read() == 1).all() and "--bands 0,1,2" in capsys.readouterr().err
    assert np.abs(read(bands="0,1,2") - COLOUR).max() < 0.01


@pytest.mark.parametrize(
    ("value", "dtype", "declared"),
    [
        (-9999, "f4", True),
        (-9999, "i2", False),
        (-3.4e38, "f4", False),
        (65535, "u2", True),
        (np.nan, "f4", False),
    ],
)
def test_the_scale_ignores_no_data(value, dtype, declared):
    pixels = 100 + 400 * RAMP
    pixels[:8, :8] = value
    write(pixels.astype(dtype), extratags=[(42113, "s", 0, str(value), True)] * declared)
    found = read()[0, 0]
    assert np.abs(found - RAMP)[8:].max() < 0.05 and not found[:8, :8].any()


@pytest.mark.parametrize("fault", ["one pixel", "pixels in every image", "a whole image"])
def test_the_scale_ignores_outliers(fault):
    for i in range(12):
        pixels = 100 + 400 * RAMP
        if fault == "pixels in every image" or (i == 0 and fault == "one pixel"):
            pixels[3, 3], pixels[9, 20] = 65535, 20000 + i
        write(
            (pixels * (100 if i == 0 and fault == "a whole image" else 1)).astype("u2"), f"{i:02d}"
        )
    assert np.abs(read()[1:, :, 10:] - RAMP[10:]).max() < 0.05


def test_without_outliers_the_pixels_are_those_of_the_first_release():
    """Resized, then from the source's lowest to its highest; and 16-bit photographs' high byte."""
    rng = np.random.RandomState(0)
    cells = rng.poisson(100, (4, 64, 64)).astype("u2")
    cells[:, 10:14, 20:24] += rng.randint(2000, 4000, (4, 4, 4)).astype("u2")  # rare, but real
    photo = rng.randint(2**16, size=(64, 64, 3), dtype="u2")
    for i, pixels in enumerate(cells):
        write(pixels, str(i))
    small = np.stack(
        [Image.fromarray(x.astype("f4")).resize((32, 32), Image.BILINEAR) for x in cells]
    )
    expected = (255 * ((small - small.min()) / (small.max() - small.min()))).round()
    assert torch.equal(load("set", 32)["train"].pixels[:, 0], torch.tensor(expected).byte())
    Path("set").rename("cells")
    write(photo, **RGB)
    expected = np.array(Image.open("set/x.tif").resize((32, 32), Image.BILINEAR))
    assert (load("set", 32)["train"].pixels[0].permute(1, 2, 0).numpy() == expected).all()


def test_without_the_extra_one_line_names_it_and_simple_grey_still_reads(monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    write((900 * RAMP).astype("u2"))
    assert np.abs(read() - RAMP).max() < 0.01
    write(RAMP)
    with pytest.raises(InputError, match="x.tif.*pip install tifffile"):
        read()


def test_a_png_with_a_large_colour_profile_is_read():
    save("set/x.png", Image.new("RGB", (8, 8), "white"), icc_profile=bytes(3_000_000))
    assert (read() == 1).all()


def test_what_is_installed_changes_neither_the_pixels_nor_the_cache(monkeypatch):
    write((900 * RAMP).astype("u2"), compression="lzw")
    pixels, files = read(), sorted(Path("cache").rglob("*"))
    shutil.rmtree("cache")
    for package in ("tifffile", "imagecodecs"):
        monkeypatch.setitem(sys.modules, package, None)
    assert (read() == pixels).all() and sorted(Path("cache").rglob("*")) == files
