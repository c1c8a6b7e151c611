"""Sets that have a form of their own: Tiny-ImageNet, VTAB's lists, and arrays as MedMNIST's."""

import re
import zipfile
from functools import lru_cache
from pathlib import Path
from threading import Lock

import numpy as np

from small_data_ssl.cli import InputError
from small_data_ssl.data import VTAB_LISTS
from small_data_ssl.images import UNLABELLED
from small_data_ssl.own.files import all_files, is_image, subfolders
from small_data_ssl.own.names import split_named, words
from small_data_ssl.own.table import Entry, Layout
from small_data_ssl.scores import VTAB_GROUPS
from small_data_ssl.tables import read_text

LOADING = Lock()  # so that threads share one copy of an array


def list_tiny_imagenet(root: Path) -> Layout:
    """Classes are in sorted order, validation images in the annotations'. test/ has no labels."""
    classes = [folder.name for folder in subfolders(root / "train")]
    images = [name for name in all_files(root) if is_image(name)]
    entries = [Entry(name, name.split("/")[1]) for name in images if re.match("train/.*/", name)]
    # Many users have moved the validation images into class folders, so find them by name.
    moved = {name.split("/")[-1]: name for name in images if name.startswith("val/")}
    for where, line in read_lines(root / "val/val_annotations.txt"):
        name, wnid, *_ = *line.split(), ""
        if wnid not in classes:
            raise InputError(f"{where}: the class '{wnid}' has no folder in {root / 'train'}")
        entries.append(Entry(moved.get(name, f"val/images/{name}"), wnid, "val"))
    entries += [Entry(n, "", "test", left_out="no label") for n in images if n.startswith("test/")]
    return Layout(root, "Tiny-ImageNet", entries, classes, is_published=True)


def is_vtab_task(folder: Path) -> bool:
    return any((folder / f"{name}.txt").exists() for name in ("train800", "train800val200"))


def vtab_tasks(root: Path) -> list[Path]:
    return [root] if is_vtab_task(root) else list(filter(is_vtab_task, subfolders(root)))


def list_vtab(task: Path) -> Layout:
    entries = []
    for split, name in VTAB_LISTS.items():
        if not (lines := read_lines(task / f"{name}.txt")):
            raise InputError(f"{task / name}.txt lists no images")
        for where, line in lines:
            if not (match := re.fullmatch(r"(.+?)\s+0*([0-9]{1,5})", line)):
                raise InputError(f"{where}: expected a path and a class number to 99,999: {line!r}")
            entries.append(Entry(match[1].replace("\\", "/"), match[2], split))
    classes = [*map(str, range(1 + max(int(entry.label) for entry in entries)))]
    is_published = any(task.name in tasks for tasks in VTAB_GROUPS.values())
    return Layout(task, "VTAB's lists", entries, classes, is_published)


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place for error messages."""
    lines = read_text(path).splitlines()
    return [(f"{path}, line {i}", line.strip()) for i, line in enumerate(lines, 1) if line.strip()]


@lru_cache(maxsize=8)
def stored_array(path: Path, key: str, changed: int) -> np.ndarray:
    """With no key, the names of all arrays. `changed` keeps a newer file from an older result."""
    try:
        with np.load(path) as arrays:
            return arrays[key] if key else np.array(arrays.files)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is no readable .npz of numbers: {error}") from error


def image_in_array(path: Path) -> np.ndarray:
    """The pixels that a path such as set.npz/train_images/7 stands for."""
    with LOADING:
        file = path.parents[1]
        image = stored_array(file, path.parent.name, file.stat().st_ctime_ns)[int(path.name)]
    has_bands_first = image.ndim == 3 and len(image) < image.shape[2]
    return image.transpose(1, 2, 0) if has_bands_first else image


def list_arrays(path: Path, column: str | None) -> Layout:
    """An .npz of train_images, train_labels and so on."""

    def array(key: str) -> np.ndarray:
        return stored_array(path, key, path.stat().st_ctime_ns)

    def keys(*kinds: str) -> dict[str, str]:
        named = (key for key in array("").tolist() if set(kinds) & set(words(key)))
        return {split_named(key)[0] or "train": key for key in named}

    images, labels, found = keys("images", "image", "x"), keys("labels", "label", "y"), {}
    advice = ""
    if not images:
        raise InputError(f"{path} has no array such as train_images, only {', '.join(array(''))}")
    for split, key in images.items():
        shape = array(key).shape
        if not (len(shape) == 3 or (len(shape) == 4 and min(shape[1], shape[3]) <= 16)):
            raise InputError(f"{path}: {key} is {shape}, not (images, height, width[, bands])")
        given = array(labels[split]) if split in labels else np.zeros((shape[0], 0))
        if len(given) != shape[0]:
            raise InputError(f"{path}: {key} has {shape[0]} images, but {len(given)} labels")
        given = given.reshape(len(given), given[:1].size)
        if given.shape[1] > 1 and column in [*map(str, range(given.shape[1]))]:
            given = given[:, [int(str(column))]]
        if given.shape[1] > 1 and (given.sum(axis=1) == 1).all():  # one column for each class
            given = given.argmax(axis=1)[:, None]
        if given.shape[1] > 1:
            advice = f"{path} gives images several labels. To score one, give --label-column 0"
        found[split] = given[:, 0].tolist() if given.shape[1] == 1 else [UNLABELLED] * shape[0]
    classes = sorted({label for split in found.values() for label in split} - {UNLABELLED})
    entries = []
    for split, key in images.items():
        part = {"unlabelled": "train", "eval": "val"}.get(split, split)
        cells = ("" if label == UNLABELLED else str(label) for label in found[split])
        entries += [Entry(f"{key}/{i}", label, part) for i, label in enumerate(cells)]
    return Layout(path, "arrays", entries, [*map(str, classes)], advice=advice)
