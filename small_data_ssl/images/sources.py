"""From what --data names to the images that training, a monitor or a probe asks for."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from torchvision.datasets import CIFAR10

from small_data_ssl.cli import InputError, note
from small_data_ssl.disk import atomic, locked
from small_data_ssl.images import bundles, holdout
from small_data_ssl.images.archives import DOWNLOADS, download, unzip
from small_data_ssl.images.cache import decode, load_files, stamp
from small_data_ssl.images.files import DECODED, UNZIPPED, all_files, files_in, is_image
from small_data_ssl.images.holdout import Splits
from small_data_ssl.images.labels import TABLES
from small_data_ssl.images.layouts import CIFAR_CLASSES, Layout, list_folder, unwrap
from small_data_ssl.images.shapes import draw_shapes
from small_data_ssl.images.store import UNLABELLED, Images, Reading, halves

SHAPES = {"train": 4000, "val": 1000, "test": 1000}
NAMED = ("shapes", *DOWNLOADS)


def one_task(source: str, how: Reading) -> Splits:
    load, *others = find_tasks(source, how).values()
    if others:
        raise InputError(f"{source} holds {1 + len(others)} tasks; give the folder of one of them")
    return with_train(load(), source)


def each_task(source: str, how: Reading, only: Collection[str]) -> Iterator[tuple[str, Splits]]:
    """The name and the splits of those tasks, or else of all, decoded one task at a time."""
    tasks = find_tasks(source, how)
    if unknown := [name for name in only if name not in tasks]:
        raise InputError(f"{source} has no task '{unknown[0]}', only {', '.join(tasks)}")
    return ((name, tasks[name]()) for name in dict.fromkeys(only or tasks))


def with_train(splits: Splits, source: str) -> Splits:
    if "train" not in splits:
        raise InputError(f"{source} has no readable training images")
    return splits


def for_monitor(source: str, how: Reading, by_place: bool) -> Iterator[tuple[Images, Images]]:
    """Reference and query images of each task. None of them is ever scored."""
    for name, load in find_tasks(source, how).items():
        splits = with_train(load(), name)
        train = (splits["train"] if by_place else holdout.for_pretraining(splits)[0]).labelled()
        reference, queries = (train, splits["val"]) if "trainval" in splits else halves(train)
        if not len(queries):
            raise InputError(f"{name} has too few labelled images for kNN; it needs class folders")
        yield reference, queries


def for_prediction(source: str, folder: Path, how: Reading) -> tuple[Images, Images]:
    """The source's labelled training images, and every image below a folder of any layout."""
    if not folder.is_dir():
        raise InputError(f"--predict takes a folder of images, which {folder} is not")
    train = holdout.labelled_train(one_task(source, how), source)
    files = all_files(root := Path(os.path.abspath(folder)))
    layout = Layout("images to label", {"new": [(n, UNLABELLED) for n in files if is_image(n)]})
    layout.left_out["files that are no images"] = [n for n in files if not is_image(n)]
    how = how._replace(scales=train.scales)  # or a dim set of images would be brightened
    if (new := load_files(root, layout, how)["new"]).scales.keys() - train.scales.keys():
        note(f"warning: {source} has no images of that depth, so these have a scale of their own")
    return train, new


def for_pictures(source: str, how: Reading) -> Images:
    """One file, or the training images of a set, or whichever it has."""
    if is_image(source) and (path := Path(os.path.abspath(source))).is_file():
        layout = Layout("one image", {"train": [(path.name, UNLABELLED)]})
        return decode(path, stamp(path), layout, path.parent.joinpath, how)["train"]
    _, splits = next(each_task(source, how, only=()))
    return splits.get("train") or next(iter(splits.values()))


def is_vtab(source: str, cache: Path) -> bool:
    if source in NAMED:
        return source == "vtab"
    return (root := as_given(source, cache)).is_dir() and bool(bundles.vtab_tasks(unwrap(root)))


def find_tasks(source: str, how: Reading) -> dict[str, Callable[[], Splits]]:
    """For each task of a source, a function that loads its splits. Only VTAB has several."""
    if how.bands and not re.fullmatch(r" *\d+( *, *\d+ *, *\d+)? *", how.bands):
        raise InputError(f"--bands takes three numbers, such as 3,2,1, or one, not '{how.bands}'")
    how = Reading(how.size, how.cache) if source in NAMED else how
    if source == "shapes":
        listing = {s: [(f"{s}/{i:04d}", i % 10) for i in range(n)] for s, n in SHAPES.items()}
        layout = Layout("generated", listing)
        return {source: partial(decode, Path(source), 1, layout, draw_shapes, how)}
    if source == "cifar10":
        return {source: partial(load_cifar10, how)}
    given = as_given(source, how.cache)
    if given.suffix.lower() == ".npz" and given.is_file():
        layout, pixels = bundles.list_arrays(given, how.label_column)
        return {given.stem: partial(decode, given, stamp(given), layout, pixels, how)}
    if given.is_file():
        root, layout = given.parent, list_folder(given.parent, how, table=given.name)
    elif tasks := bundles.vtab_tasks(root := unwrap(given)):
        return {task.name: partial(load_vtab, task, how) for task in tasks}
    elif (root / "val/val_annotations.txt").exists():
        layout = bundles.list_tiny_imagenet(root)
    else:
        wrappers = enumerate(root.parents[: len(root.parts) - len(given.parts)], start=1)
        above = ["../" * up + name for up, folder in wrappers for name in sorted(files_in(folder))]
        layout = list_folder(root, how, above=above)
    return {root.name: partial(load_files, root, layout, how)}


def as_given(source: str, cache: Path) -> Path:
    """The source's folder, table or .npz, downloaded and unzipped."""
    path = download(source, cache) if source in DOWNLOADS else Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it {', '.join(NAMED)}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook; save its table as CSV UTF-8")
    is_open = path.is_dir() or path.suffix.lower() in (*TABLES, ".npz")
    return Path(os.path.abspath(path if is_open else unzip(path, cache / UNZIPPED)))


def load_vtab(task: Path, how: Reading) -> Splits:
    return load_files(task, bundles.list_vtab(task), how)


def load_cifar10(how: Reading) -> Splits:
    """The labels are kept apart, so that the archive is read only for decoding."""

    @cache
    def images() -> dict[str, Any]:
        with locked(download("cifar10", how.cache)):  # torchvision checks it, and unpacks it
            train, test = (CIFAR10(how.cache, x, download=True) for x in (True, False))
        names = [f"data_batch_{i // 10_000 + 1}/{i % 10_000:04d}" for i in range(len(train))]
        names += [f"test_batch/{i:04d}" for i in range(len(test))]
        pairs = zip([*train.data, *test.data], train.targets + test.targets, strict=True)
        return dict(zip(names, pairs, strict=True))

    if not (index := how.cache / DECODED / "cifar10.json").exists():
        with atomic(index) as partial_file:
            partial_file.write_text(json.dumps({name: y for name, (_, y) in images().items()}))
    layout = Layout("CIFAR-10", {"train": [], "test": []}, CIFAR_CLASSES, is_published=True)
    for name, label in json.loads(index.read_text()).items():
        layout.splits["test" if name.startswith("test") else "train"].append((name, label))
    return decode(Path("cifar10"), 1, layout, lambda name: images()[name][0], how)
