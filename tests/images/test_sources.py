"""Layouts, awkward files, the cache and downloads. Every file is made here."""

import os
import shutil
import struct
import sys
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import for_monitor, for_pretraining, for_probe, load, save, summary, write_vtab
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, resize

from small_data_ssl import data as datasets
from small_data_ssl.cli import InputError


def visible(folder):
    """Its files, but for the locks."""
    return [name for name in os.listdir(folder) if not name.endswith(".lock")]


def write_tiny_imagenet(root):
    for wnid, grey in (("n09", 90), ("n01", 10)):
        save(root / f"train/{wnid}/images/{wnid}_0.JPEG", grey)
        (root / f"train/{wnid}/{wnid}_boxes.txt").touch()
    save(root / "val/images/val_2.JPEG", 92)
    save(root / "val/images/val_10.JPEG", 12)
    save(root / "test/images/test_0.JPEG")
    (root / "wnids.txt").write_text("n09\nn01\n")
    (root / "val/val_annotations.txt").write_text("val_2.JPEG\tn09\t0\t0\nval_10.JPEG\tn01\t0\t0\n")
    return root


def assert_is_tiny_imagenet(splits):
    expected = {"train": [(10, 0), (90, 1)], "val": [(92, 1), (12, 0)]}
    assert {split: summary(images) for split, images in splits.items()} == expected


# Layouts


@pytest.mark.parametrize("form", ["folder", "parent", "zip", "val in class folders"])
def test_tiny_imagenet(form):
    source = root = write_tiny_imagenet(Path("parent/tiny-imagenet-200"))
    if form == "parent":
        source = "parent"
    elif form == "zip":
        source = shutil.make_archive("archive", "zip", "parent")
    elif form != "folder":
        os.renames(root / "val/images/val_2.JPEG", root / "val/n09/val_2.JPEG")
    assert_is_tiny_imagenet(load(source))


def test_splits_share_their_class_numbers_and_litter_is_ignored():
    for name, grey in {"train/b/1": 1, "train/c/deep/2": 2, "train/a/3": 3, "Valid/c/4": 4}.items():
        save(f"set/{name}.PNG", grey)
    for litter in ("train/.ipynb_checkpoints/x", "train/a/._3", "__MACOSX/train/a/x"):
        save(f"set/{litter}.png")
    Path("set/train/a/Thumbs.db").touch()
    splits = load("set")
    assert summary(splits["train"]) == [(3, 0), (1, 1), (2, 2)]
    assert summary(splits["val"]) == [(4, 2)]


def test_splits_may_be_wrapped_and_a_test_split_unlabelled():
    for name, grey in {"train/train/a/1": 1, "train/train/b/2": 2, "val/val/b/3": 3}.items():
        save(f"set/{name}.png", grey)
    save("set/test/unknown/4.png", 4)
    _, train, test = next(for_probe("set", 8, "cache"))
    assert (summary(train), summary(test)) == ([(1, 0), (2, 1)], [(3, 1)])


def test_the_cache_may_lie_among_the_images():
    save("cache/pets/a/1.png", 1)
    save("cache/pets/b/2.png", 2)
    load(shutil.make_archive("other", "zip", write_tiny_imagenet(Path("other"))))
    assert summary(load("cache")["train"]) == [(1, 0), (2, 1)]


def test_a_class_may_be_called_train():
    save("set/car/1.png", 1)
    save("set/train/2.png", 2)
    assert summary(load("set")["train"]) == [(1, 0), (2, 1)]


def test_no_monitor_ever_sees_the_test_split(data):
    shutil.copytree(data, "set", ignore=shutil.ignore_patterns("val"))
    seen = (
        *for_pretraining("set", 8, "cache"),
        *for_monitor("set"),
    )
    assert all(len(part) and name.startswith("train/") for part in seen for name in part.names)
    assert all(n.startswith("test/") for n in next(for_probe("set", 8, "cache"))[2].names)


def test_label_lists_as_people_save_them():
    task = write_vtab(Path("bundle"), ["task"]) / "task"
    save(task / "test/é 1 2.png", 77)
    (task / "test.txt").write_bytes("\ufefftest/é 1 2.png 3\r\n\r\ntest\\0.png\t0 \r\n".encode())
    assert summary(load(task)["test"]) == [(77, 3), (10, 0)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"test/0.png 0\n\ntest/1.png cat", "test.txt, line 3"),
        (b"", "lists no images"),
        (b"gone.png 0", "none of the test images"),
    ],
)
def test_a_bad_label_list_is_named(text, cause):
    (write_vtab(Path("bundle"), ["task"]) / "task/test.txt").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        load("bundle")


def test_sources_without_images_are_named():
    Path("empty").mkdir()
    Path("notes.rar").write_text("hello")
    for source, cause in (("empty", "holds no images"), ("notes.rar", "nor a readable zip")):
        with pytest.raises(InputError, match=cause):
            load(source)


def test_shapes_is_balanced_repeatable_and_never_repeats(monkeypatch):
    monkeypatch.setattr(datasets, "SHAPES", {"train": 40, "val": 20, "test": 20})
    first = load("shapes")
    shutil.rmtree("cache")
    assert torch.equal(first["test"].pixels, load("shapes")["test"].pixels)
    assert first["train"].labels.bincount().tolist() == [4] * 10
    assert len(torch.cat([images.pixels for images in first.values()]).unique(dim=0)) == 80


# Awkward files


def test_images_are_squashed_as_torchvision_does():
    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(30, 50, 3), dtype=np.uint8))
    save("set/wide.png", image)
    assert torch.equal(load("set", 16)["train"].pixels[0], pil_to_tensor(resize(image, [16, 16])))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "jpg"), ("P", "png"), ("RGB", "webp"), ("RGB", "bmp"), ("RGBA", "tif")],
)
def test_colour_survives(mode, suffix):
    save(f"set/x.{suffix}", Image.new("RGB", (8, 8), (204, 51, 102)).convert(mode))
    assert load("set")["train"].pixels[0, :, 4, 4].tolist() == pytest.approx([204, 51, 102], abs=4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    ink = np.zeros((8, 8, 4), np.uint8)
    ink[2:6, 2:6, 3] = 255
    save("set/ink.png", Image.fromarray(ink).convert(mode))
    assert (load("set")["train"].pixels[0].numpy() == 255 - ink[..., 3]).all()


def test_exif_rotation_is_applied():
    sideways, exif = np.zeros((8, 8), np.uint8), Image.Exif()
    sideways[:, :4], exif[0x0112] = 255, 6  # 6: the left edge is the top
    save("set/x.jpg", sideways, exif=exif)
    upright = load("set")["train"].pixels
    assert upright[..., :4, :].min() > 240 and upright[..., 4:, :].max() < 15


@pytest.mark.parametrize(
    ("dtype", "suffix", "unit"),
    [("<u2", "png", 10), (">u2", "tif", 200), ("i4", "tif", 1000), ("f4", "tif", 1e-3)],
)
def test_deep_grey_keeps_its_gradient_on_one_scale(dtype, suffix, unit):
    ramp = np.tile(np.arange(8) * 15, (8, 1))
    save(f"set/train/dim.{suffix}", ((ramp + 50) * unit).astype(dtype))
    save("set/train/ordinary.png", 7)
    save(f"set/test/bright.{suffix}", ((ramp + 200) * unit).astype(dtype))
    splits = load("set")
    assert (splits["train"].pixels[0].numpy() == ramp).all()
    assert (splits["train"].pixels[1] == 7).all()
    assert (splits["test"].pixels[0].numpy() == ramp + 150).all()


def test_frames_are_named_and_a_16_bit_colour_png_is_read_whole(capsys, monkeypatch):
    pytest.importorskip("imagecodecs")

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    save("set/stack.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, 0, 50, 250)
    chunks = map(chunk, (b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND"))
    Path("set/deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert load("set")["train"].pixels[0, :, 0, 0].tolist() == [0, 51, 255]
    assert "stack.tif, have several frames" in capsys.readouterr().err
    shutil.rmtree("cache")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match="deep.png.*pip install imagecodecs"):
        load("set")


def test_damaged_files_are_skipped_and_named_every_time(monkeypatch, capsys):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    save("set/a/huge.png", Image.new("L", (200, 200)))
    save("set/a/cut.jpg", np.random.RandomState(0).randint(256, size=(64, 64), dtype=np.uint8))
    os.truncate("set/a/cut.jpg", 1000)
    Path("set/a/empty.jpg").touch()
    Path("set/a/page.jpg").write_text("<html>")
    save("set/a/z.png", 1)
    save("set/b/z.png", 2)
    for _ in range(2):  # decoded, then cached
        assert summary(load("set")["train"]) == [(1, 0), (2, 1)]
        said = capsys.readouterr().err
        assert all(name in said for name in ("huge.png", "cut.jpg", "empty.jpg", "page.jpg"))
        assert "2 train images; 4 skipped" in said


# The cache


def test_images_are_decoded_once_and_again_when_they_change(monkeypatch):
    opened, image_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or image_open(path))
    save("set/1.bmp", 1)
    assert summary(load("set")["train"]) == summary(load("set")["train"]) and len(opened) == 1
    save("set/1.bmp", 9)  # the same size
    os.utime("set/1.bmp", (0, 0))
    assert summary(load("set")["train"]) == [(9, -1)]
    save("set/2.bmp", 2)
    assert summary(load("set")["train"]) == [(9, -1), (2, -1)]
    assert len(visible("cache/cache-decoded")) == 4  # older versions are gone


def test_an_interrupted_decode_leaves_no_cache(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    save("set/1.png", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        load("set")
    assert not visible("cache/cache-decoded")
    assert summary(load("set")["train"]) == [(1, -1)]


def test_a_link_to_a_folder_above_is_not_followed():
    save("set/cat/1.png", 1)
    save("elsewhere/2.png", 2)
    for link, target in {
        "set/cat/back": "..",
        "set/dog": "../elsewhere",
        "elsewhere/on": "../set",
    }.items():
        Path(link).symlink_to(target)
    assert summary(load("set")["train"]) == [(1, 0), (2, 1)]


def test_an_error_of_the_system_stops_the_decode_and_is_not_cached(monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    save("set/1.png", 1)
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="1.png"):
        patch.setattr(Image, "open", refuse)
        load("set")
    assert summary(load("set")["train"]) == [(1, -1)]


def test_a_file_named_by_its_whole_path_is_read_again_though_its_size_and_time_stay():
    task, file = write_vtab(Path("bundle"), ["task"]) / "task", Path("far.bmp").resolve()
    (task / "test.txt").write_text(f"{file} 0")
    for grey in (1, 2):
        save(file, grey)
        os.utime(file, (0, 0))
        assert summary(load(task)["test"]) == [(grey, 0)]


@pytest.mark.parametrize("suffix", ["uint8", "json", "looks", "copies"])
def test_a_damaged_cache_is_named_and_deleting_it_helps(suffix):
    save("set/1.png", 1)
    load("set")
    (path,) = Path("cache").rglob(f"*.{suffix}")
    os.truncate(path, 5)
    with pytest.raises(InputError, match=f"{path.name} is damaged; delete it"):
        load("set")
    path.unlink()
    assert summary(load("set")["train"]) == [(1, -1)]


def test_a_zip_may_have_backslashes_replaces_its_old_copy_and_must_fit_the_disk(monkeypatch):
    def write(grey):
        save("x.png", grey)
        with zipfile.ZipFile("a.zip", "w") as archive:
            for name in ("cat\\1.png", "dog\\1.png"):
                archive.writestr(name, Path("x.png").read_bytes())

    for grey in (1, 2):
        write(grey)
        assert summary(load("a.zip")["train"]) == [(grey, 0), (grey, 1)]
    assert [len(visible(f"cache/cache-{kind}")) for kind in ("unzipped", "decoded")] == [1, 4]
    write(3)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(InputError, match="a.zip unzips to .* free"):
        load("a.zip")
