"""From what --data names to the images that training, a monitor or a probe asks for."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torchvision.datasets import CIFAR10

from small_data_ssl.cli import InputError, note
from small_data_ssl.disk import locked
from small_data_ssl.images import bundles
from small_data_ssl.images.archives import DOWNLOADS, download, unzip
from small_data_ssl.images.bundles import vtab_tasks
from small_data_ssl.images.cache import decode, load_files, stamp
from small_data_ssl.images.files import UNZIPPED, files_in
from small_data_ssl.images.labels import TABLES
from small_data_ssl.images.layouts import Layout, image_files, list_folder, unwrap
from small_data_ssl.images.shapes import draw_shapes
from small_data_ssl.images.store import AS_IS, UNLABELLED, Images, Reading, halves, hold_out

SHAPES = {"train": 4000, "val": 1000, "test": 1000}
NAMED = ("shapes", *DOWNLOADS)


def one_task(source: str, size: int, cache: str, how: Reading = AS_IS) -> dict[str, Images]:
    tasks = find_tasks(source, size, Path(cache), how)
    if len(tasks) > 1:
        raise InputError(f"{source} holds {len(tasks)} tasks; give the folder of one of them")
    return next(iter(tasks.values()))()


def for_pretraining(
    source: str, size: int, cache: str, how: Reading = AS_IS
) -> tuple[Images, Images]:
    """The images to train on, and labelled ones to monitor with, which may be none."""
    return pretraining_split(one_task(source, size, cache, how), source)


def pretraining_split(splits: dict[str, Images], source: str) -> tuple[Images, Images]:
    train = need(splits, "train", source)
    if len(train.labelled().labels.unique()) == 1:  # one class gives kNN nothing to tell apart
        return hold_out(replace(train, labels=torch.full_like(train.labels, UNLABELLED)))
    if "val" in splits and len(splits["val"].labelled()):
        return train, splits["val"].labelled()
    return hold_out(train)  # never `test`: the monitor chooses the checkpoint


def for_monitor(
    source: str, size: int, cache: str, how: Reading = AS_IS
) -> Iterator[tuple[Images, Images]]:
    """Reference and query images of each task. Neither comes from a test split."""
    for name, load in find_tasks(source, size, Path(cache), how).items():
        splits = load()
        train = need(splits, "train", name).labelled()
        reference, queries = (train, splits["val"]) if "trainval" in splits else halves(train)
        if not len(queries):
            raise InputError(f"{name} has too few labelled images for kNN; it needs class folders")
        yield reference, queries


def for_probe(
    source: str, size: int, cache: str, only: Collection[str] = (), how: Reading = AS_IS
) -> Iterator[tuple[str, Images, Images]]:
    """The name, training images and test images of each task, decoded one task at a time."""
    tasks = find_tasks(source, size, Path(cache), how)
    if unknown := [name for name in only if name not in tasks]:
        raise InputError(f"{source} has no task '{unknown[0]}', only {', '.join(tasks)}")
    for name in dict.fromkeys(only or tasks):
        yield name, *probing_split(tasks[name](), name)


def labelled_train(splits: dict[str, Images], name: str) -> Images:
    train = need(splits, "trainval" if "trainval" in splits else "train", name).labelled()
    if not len(train):
        raise InputError(f"{name} has no labels; a probe needs class folders or a label table")
    if len(train.labels.unique()) == 1:
        only = train.classes[int(train.labels[0])]
        raise InputError(f"{name}: train has only one class, {only}; a probe needs two or more")
    return train


def probing_split(splits: dict[str, Images], name: str) -> tuple[Images, Images]:
    train = labelled_train(splits, name)
    held = [splits[split].labelled() for split in ("test", "val") if split in splits]
    train, test = (train, next(filter(None, held))) if any(held) else hold_out(train)
    if not len(test):
        raise InputError(f"{name} needs test/ or val/, or five images in a class to hold one out")
    return train, test


def for_export(
    source: str, size: int, cache: str, how: Reading = AS_IS
) -> Iterator[tuple[str, dict[str, Images]]]:
    """Each task's name and splits: everything in a source, labelled or not, once each."""
    for name, load in find_tasks(source, size, Path(cache), how).items():
        yield name, {split: images for split, images in load().items() if split != "trainval"}


def for_prediction(
    source: str, folder: Path, size: int, cache: str, how: Reading
) -> tuple[Images, Images]:
    """The source's labelled training images, and every image below a folder of any layout."""

    def everything(root: Path) -> Layout:
        return Layout("images to label", {"new": [(n, UNLABELLED) for n in image_files(root)]})

    if not folder.is_dir():
        raise InputError(f"--predict takes a folder of images, which {folder} is not")
    train = labelled_train(one_task(source, size, cache, how), source)
    how = how._replace(scales=train.scales)  # or a dim set of images would be brightened
    new = load_files(Path(os.path.abspath(folder)), everything, size, Path(cache), how)["new"]
    if new.scales.keys() - train.scales.keys():
        note(f"warning: {source} has no images of that depth, so these have a scale of their own")
    return train, new


def is_vtab(source: str, cache: str) -> bool:
    if source in NAMED:
        return source == "vtab"
    return (root := as_given(source, Path(cache))).is_dir() and bool(vtab_tasks(unwrap(root)))


def contains(source: str, path: Path) -> bool:
    """Whether what is written at this path would then be read as part of the source."""
    root = Path(source).expanduser().resolve()
    return source not in NAMED and path.resolve().is_relative_to(root)


def need(splits: dict[str, Images], split: str, source: str) -> Images:
    if split not in splits:
        raise InputError(f"{source} has no readable training images")
    return splits[split]


def find_tasks(
    source: str, size: int, cache: Path, how: Reading = AS_IS
) -> dict[str, Callable[[], dict[str, Images]]]:
    """For each task of a source, a function that loads its splits. Only VTAB has several."""
    if how.bands and not re.fullmatch(r" *\d+( *, *\d+ *, *\d+)? *", how.bands):
        raise InputError(f"--bands takes three numbers, such as 3,2,1, or one, not '{how.bands}'")
    if source == "shapes":
        return {source: partial(load_shapes, size, cache)}
    if source == "cifar10":
        return {source: partial(load_cifar10, size, cache)}
    how = AS_IS if source in NAMED else how
    outer = as_given(source, cache)
    if outer.suffix.lower() == ".npz" and outer.is_file():
        return {outer.stem: partial(load_arrays, outer, size, cache, how)}
    load = partial(load_files, size=size, cache=cache, how=how)
    if outer.is_file():
        by_table = partial(list_folder, column=how.label_column, table=outer.name)
        return {outer.parent.name: partial(load, outer.parent, by_table)}
    root = unwrap(outer)
    if tasks := vtab_tasks(root):
        return {task.name: partial(load, task, bundles.list_vtab) for task in tasks}
    if (root / "val/val_annotations.txt").exists():
        return {root.name: partial(load, root, bundles.list_tiny_imagenet)}
    wrappers = list(root.parents)[: len(root.parts) - len(outer.parts)]
    above = ["../" * up + name for up, w in enumerate(wrappers, 1) for name in sorted(files_in(w))]
    lister = partial(list_folder, column=how.label_column, above=above)
    return {root.name: partial(load, root, lister)}


def as_given(source: str, cache: Path) -> Path:
    """The source's folder, table or .npz, downloaded and unzipped."""
    path = download(source, cache) if source in DOWNLOADS else Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it {', '.join(NAMED)}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook; save its table as CSV UTF-8")
    is_open = path.is_dir() or path.suffix.lower() in (*TABLES, ".txt", ".npz")
    return Path(os.path.abspath(path if is_open else unzip(path, cache / UNZIPPED)))


def load_arrays(path: Path, size: int, cache: Path, how: Reading) -> dict[str, Images]:
    return decode(path, stamp(path), *bundles.list_arrays(path), size, cache, how)


def load_cifar10(size: int, cache: Path) -> dict[str, Images]:
    with locked(download("cifar10", cache)):  # torchvision checks that archive, and unpacks it
        train, test = (CIFAR10(cache, is_train, download=True) for is_train in (True, False))
    batches = [f"data_batch_{i // 10_000 + 1}/{i % 10_000:04d}" for i in range(len(train))]
    tested = [f"test_batch/{i:04d}" for i in range(len(test))]
    listing = {
        "train": [*zip(batches, train.targets, strict=True)],
        "test": [*zip(tested, test.targets, strict=True)],
    }
    arrays = dict(zip(batches + tested, [*train.data, *test.data], strict=True))
    layout = Layout("CIFAR-10", listing, train.classes)
    return decode(Path("cifar10"), 1, layout, arrays.__getitem__, size, cache)


def load_shapes(size: int, cache: Path) -> dict[str, Images]:
    listing = {s: [(f"{s}/{i:04d}", i % 10) for i in range(count)] for s, count in SHAPES.items()}
    return decode(Path("shapes"), 1, Layout("generated", listing), draw_shapes, size, cache)
