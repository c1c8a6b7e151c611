"""From what --data names to the images that training, a monitor or a probe asks for."""

import os
import pickle
import tarfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from small_data_ssl.images import layouts
from small_data_ssl.images.archives import DOWNLOADS, download, unzip
from small_data_ssl.images.cache import decode, load_files
from small_data_ssl.images.layouts import UNZIPPED, Listing, unwrap, vtab_tasks
from small_data_ssl.images.shapes import draw_shapes
from small_data_ssl.images.store import Images, halves, hold_out
from small_data_ssl.plumbing import InputError

SHAPES = {"train": 4000, "val": 1000, "test": 1000}


def for_pretraining(source: str, size: int, cache: str) -> tuple[Images, Images]:
    """The images to train on, and labelled ones to monitor with, which may be none."""
    tasks = find_tasks(source, size, Path(cache))
    if len(tasks) > 1:
        raise InputError(f"{source} holds {len(tasks)} tasks; give the folder of one of them")
    splits = next(iter(tasks.values()))()
    train = need(splits, "train", source)
    if "val" in splits and len(splits["val"].labelled()):
        return train, splits["val"].labelled()
    return hold_out(train)  # never `test`: the monitor chooses the checkpoint


def for_monitor(source: str, size: int, cache: str) -> Iterator[tuple[Images, Images]]:
    """Reference and query images of each task. Neither comes from a test split."""
    for name, load in find_tasks(source, size, Path(cache)).items():
        splits = load()
        train = need(splits, "train", name).labelled()
        reference, queries = (train, splits["val"]) if "trainval" in splits else halves(train)
        if not len(queries):
            raise InputError(f"{name} has too few labelled images for kNN; it needs class folders")
        yield reference, queries


def for_probe(
    source: str, size: int, cache: str, only: Collection[str] = ()
) -> Iterator[tuple[str, Images, Images]]:
    """The name, training images and test images of each task, decoded one task at a time."""
    tasks = find_tasks(source, size, Path(cache))
    if unknown := [name for name in only if name not in tasks]:
        raise InputError(f"{source} has no task '{unknown[0]}', only {', '.join(tasks)}")
    for name in dict.fromkeys(only or tasks):
        splits = {split: images.labelled() for split, images in tasks[name]().items()}
        train = need(splits, "trainval" if "trainval" in splits else "train", name)
        if not len(train):
            raise InputError(f"{name} has no labels; a probe needs two or more class folders")
        test = splits.get("test") or splits.get("val")
        train, test = (train, test) if test else hold_out(train)
        if not len(test):
            raise InputError(
                f"{name} needs test/ or val/, or five images in a class to hold one out"
            )
        yield name, train, test


def for_export(source: str, size: int, cache: str) -> Iterator[tuple[str, str, Images]]:
    """The task, the split and the images of everything in a source, labelled or not, once each."""
    for name, load in find_tasks(source, size, Path(cache)).items():
        yield from ((name, s, images) for s, images in load().items() if s != "trainval")


def is_vtab(source: str, cache: str) -> bool:
    if source in ("shapes", *DOWNLOADS):
        return source == "vtab"
    return bool(vtab_tasks(locate(source, Path(cache))))


def need(splits: dict[str, Images], split: str, source: str) -> Images:
    if split not in splits:
        raise InputError(f"{source} has no readable training images")
    return splits[split]


def find_tasks(source: str, size: int, cache: Path) -> dict[str, Callable[[], dict[str, Images]]]:
    """For each task of a source, a function that loads its splits. Only VTAB has several."""
    if source == "shapes":
        return {source: partial(load_shapes, size, cache)}
    if source == "cifar10":
        return {source: partial(load_cifar10, size, cache)}
    root = locate(source, cache)
    if tasks := vtab_tasks(root):
        return {t.name: partial(load_files, t, layouts.list_vtab, size, cache) for t in tasks}
    is_tiny_imagenet = (root / "val/val_annotations.txt").exists()
    lister = layouts.list_tiny_imagenet if is_tiny_imagenet else layouts.list_folder
    return {root.name: partial(load_files, root, lister, size, cache)}


def locate(source: str, cache: Path) -> Path:
    """The source's folder: downloaded, unzipped, and inside any folders that only wrap it."""
    path = download(source, cache) if source in DOWNLOADS else Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it shapes, {', '.join(DOWNLOADS)}")
    return unwrap(Path(os.path.abspath(path if path.is_dir() else unzip(path, cache / UNZIPPED))))


def load_cifar10(size: int, cache: Path) -> dict[str, Images]:
    arrays = {}
    listing: Listing = {"train": [], "test": []}
    with tarfile.open(download("cifar10", cache)) as archive:
        for member in archive:
            if "_batch" in Path(member.name).name and (file := archive.extractfile(member)):
                batch = pickle.load(file, encoding="latin1")  # safe: the checksum has been checked
                for i, label in enumerate(batch["labels"]):
                    name = f"{Path(member.name).name}/{i:04d}"
                    arrays[name] = batch["data"][i].reshape(3, 32, 32).transpose(1, 2, 0)
                    listing["test" if name.startswith("test") else "train"].append((name, label))
    listing["train"].sort()  # the archive's batches are not in order
    version = DOWNLOADS["cifar10"][0]
    return decode(
        Path("cifar10"), version, listing, lambda n: Image.fromarray(arrays[n]), size, cache
    )


def load_shapes(size: int, cache: Path) -> dict[str, Images]:
    listing = {s: [(f"{s}/{i:04d}", i % 10) for i in range(count)] for s, count in SHAPES.items()}
    return decode(Path("shapes"), 1, listing, draw_shapes, size, cache)
