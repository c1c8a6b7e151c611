"""From what --data names to the images that training, a monitor or a probe asks for."""

import functools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torchvision.datasets import CIFAR10

from small_data_ssl.cli import InputError, note
from small_data_ssl.disk import atomic, locked
from small_data_ssl.images import bundles, holdout
from small_data_ssl.images.archives import DOWNLOADS, download, unzip
from small_data_ssl.images.bundles import vtab_tasks
from small_data_ssl.images.cache import decode, load_files, stamp
from small_data_ssl.images.files import DECODED, UNZIPPED, all_files, files_in, is_image
from small_data_ssl.images.holdout import Splits
from small_data_ssl.images.labels import TABLES
from small_data_ssl.images.layouts import CIFAR_CLASSES, Layout, list_folder, unwrap
from small_data_ssl.images.shapes import draw_shapes
from small_data_ssl.images.store import AS_IS, UNLABELLED, Images, Reading, halves

SHAPES = {"train": 4000, "val": 1000, "test": 1000}
NAMED = ("shapes", *DOWNLOADS)


def one_task(source: str, size: int, cache: str, how: Reading = AS_IS) -> Splits:
    tasks = find_tasks(source, size, Path(cache), how)
    if len(tasks) > 1:
        raise InputError(f"{source} holds {len(tasks)} tasks; give the folder of one of them")
    return with_train(next(iter(tasks.values()))(), source)


def each_task(
    source: str, size: int, cache: str, how: Reading = AS_IS, only: Collection[str] = ()
) -> Iterator[tuple[str, Splits]]:
    """The name and the splits of each task, decoded one task at a time."""
    tasks = find_tasks(source, size, Path(cache), how)
    if unknown := [name for name in only if name not in tasks]:
        raise InputError(f"{source} has no task '{unknown[0]}', only {', '.join(tasks)}")
    return ((name, tasks[name]()) for name in dict.fromkeys(only or tasks))


def with_train(splits: Splits, source: str) -> Splits:
    if "train" not in splits:
        raise InputError(f"{source} has no readable training images")
    return splits


def for_monitor(
    source: str, size: int, cache: str, how: Reading = AS_IS, by_place: bool = False
) -> Iterator[tuple[Images, Images]]:
    """Reference and query images of each task. None of them is ever scored."""
    for name, splits in each_task(source, size, cache, how):
        train = with_train(splits, name)["train"]
        train = (train if by_place else holdout.for_pretraining(splits)[0]).labelled()
        reference, queries = (train, splits["val"]) if "trainval" in splits else halves(train)
        if not len(queries):
            raise InputError(f"{name} has too few labelled images for kNN; it needs class folders")
        yield reference, queries


def for_prediction(
    source: str, folder: Path, size: int, cache: str, how: Reading
) -> tuple[Images, Images]:
    """The source's labelled training images, and every image below a folder of any layout."""

    def everything(root: Path) -> Layout:
        others = {"files that are no images": [n for n in all_files(root) if not is_image(n)]}
        listing = {"new": [(name, UNLABELLED) for name in all_files(root) if is_image(name)]}
        return Layout("images to label", listing, left_out=others)

    if not folder.is_dir():
        raise InputError(f"--predict takes a folder of images, which {folder} is not")
    train = holdout.labelled_train(one_task(source, size, cache, how), source)
    how = how._replace(scales=train.scales)  # or a dim set of images would be brightened
    new = load_files(Path(os.path.abspath(folder)), everything, size, Path(cache), how)["new"]
    if new.scales.keys() - train.scales.keys():
        note(f"warning: {source} has no images of that depth, so these have a scale of their own")
    return train, new


def for_pictures(source: str, size: int, cache: str, how: Reading) -> Images:
    """One file, or the training images of a set, or whichever it has."""
    if is_image(source) and (path := Path(os.path.abspath(source))).is_file():
        layout = Layout("one image", {"train": [(path.name, UNLABELLED)]})
        return decode(path, stamp(path), layout, path.parent.joinpath, size, Path(cache), how)[
            "train"
        ]
    _, splits = next(each_task(source, size, cache, how))
    return splits.get("train") or next(iter(splits.values()))


def is_vtab(source: str, cache: str) -> bool:
    if source in NAMED:
        return source == "vtab"
    return (root := as_given(source, Path(cache))).is_dir() and bool(vtab_tasks(unwrap(root)))


def find_tasks(
    source: str, size: int, cache: Path, how: Reading = AS_IS
) -> dict[str, Callable[[], Splits]]:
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
        by_table = partial(list_folder, how=how, table=outer.name)
        return {outer.parent.name: partial(load, outer.parent, by_table)}
    root = unwrap(outer)
    if tasks := vtab_tasks(root):
        return {task.name: partial(load, task, bundles.list_vtab) for task in tasks}
    if (root / "val/val_annotations.txt").exists():
        return {root.name: partial(load, root, bundles.list_tiny_imagenet)}
    wrappers = list(root.parents)[: len(root.parts) - len(outer.parts)]
    above = ["../" * up + name for up, w in enumerate(wrappers, 1) for name in sorted(files_in(w))]
    lister = partial(list_folder, how=how, above=above)
    return {root.name: partial(load, root, lister)}


def as_given(source: str, cache: Path) -> Path:
    """The source's folder, table or .npz, downloaded and unzipped."""
    path = download(source, cache) if source in DOWNLOADS else Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it {', '.join(NAMED)}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook; save its table as CSV UTF-8")
    is_open = path.is_dir() or path.suffix.lower() in (*TABLES, ".npz")
    return Path(os.path.abspath(path if is_open else unzip(path, cache / UNZIPPED)))


def load_arrays(path: Path, size: int, cache: Path, how: Reading) -> Splits:
    return decode(path, stamp(path), *bundles.list_arrays(path, how.label_column), size, cache, how)


def load_cifar10(size: int, cache: Path) -> Splits:
    """The labels are kept apart, so that the archive is read only for decoding."""

    @functools.cache
    def images() -> dict[str, Any]:
        with locked(download("cifar10", cache)):  # torchvision checks that archive, and unpacks it
            train, test = (CIFAR10(cache, is_train, download=True) for is_train in (True, False))
        names = [f"data_batch_{i // 10_000 + 1}/{i % 10_000:04d}" for i in range(len(train))]
        names += [f"test_batch/{i:04d}" for i in range(len(test))]
        pairs = zip([*train.data, *test.data], train.targets + test.targets, strict=True)
        return dict(zip(names, pairs, strict=True))

    if not (index := cache / DECODED / "cifar10.json").exists():
        with atomic(index) as partial_file:
            partial_file.write_text(json.dumps({name: y for name, (_, y) in images().items()}))
    layout = Layout("CIFAR-10", {"train": [], "test": []}, CIFAR_CLASSES, is_published=True)
    for name, label in json.loads(index.read_text()).items():
        layout.splits["test" if name.startswith("test") else "train"].append((name, label))
    return decode(Path("cifar10"), 1, layout, lambda name: images()[name][0], size, cache)


def load_shapes(size: int, cache: Path) -> Splits:
    listing = {s: [(f"{s}/{i:04d}", i % 10) for i in range(count)] for s, count in SHAPES.items()}
    return decode(Path("shapes"), 1, Layout("generated", listing), draw_shapes, size, cache)
