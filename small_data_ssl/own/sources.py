"""From the path that --data names to its images."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from small_data_ssl.cli import InputError, note
from small_data_ssl.data import NAMED, each_task, one_task
from small_data_ssl.images import UNLABELLED, Images, Reading, Splits
from small_data_ssl.own import bundles, holdout
from small_data_ssl.own.archives import unzip
from small_data_ssl.own.cache import decode, load_files, stamp
from small_data_ssl.own.files import UNZIPPED, all_files, files_in, is_image
from small_data_ssl.own.labels import TABLES
from small_data_ssl.own.layouts import Layout, list_folder, unwrap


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
    return (root := as_given(source, cache)).is_dir() and bool(bundles.vtab_tasks(unwrap(root)))


def tasks(source: str, how: Reading) -> dict[str, Callable[[], Splits]]:
    """For each task of a source, a function that loads its splits. Only VTAB has several."""
    if how.bands and not re.fullmatch(r" *\d+( *, *\d+ *, *\d+)? *", how.bands):
        raise InputError(f"--bands takes three numbers, such as 3,2,1, or one, not '{how.bands}'")
    given = as_given(source, how.cache)
    if given.suffix.lower() == ".npz" and given.is_file():
        layout, pixels = bundles.list_arrays(given, how.label_column)
        return {given.stem: partial(decode, given, stamp(given), layout, pixels, how)}
    if given.is_file():
        root, layout = given.parent, list_folder(given.parent, how, table=given.name)
    elif found := bundles.vtab_tasks(root := unwrap(given)):
        return {task.name: partial(load_vtab, task, how) for task in found}
    elif (root / "val/val_annotations.txt").exists():
        layout = bundles.list_tiny_imagenet(root)
    else:
        wrappers = enumerate(root.parents[: len(root.parts) - len(given.parts)], start=1)
        above = ["../" * up + name for up, folder in wrappers for name in sorted(files_in(folder))]
        layout = list_folder(root, how, above=above)
    return {root.name: partial(load_files, root, layout, how)}


def as_given(source: str, cache: Path) -> Path:
    """The source's folder, table or .npz, unzipped if need be."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it {', '.join(NAMED)}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook; save its table as CSV UTF-8")
    is_open = path.is_dir() or path.suffix.lower() in (*TABLES, ".npz")
    return Path(os.path.abspath(path if is_open else unzip(path, cache / UNZIPPED)))


def load_vtab(task: Path, how: Reading) -> Splits:
    return load_files(task, bundles.list_vtab(task), how)
