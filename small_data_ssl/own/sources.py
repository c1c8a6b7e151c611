"""From the path that --data names to its images."""

import os
import re
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

from small_data_ssl.cli import InputError
from small_data_ssl.data import NAMED, each_task
from small_data_ssl.disk import digest
from small_data_ssl.images import Images, Reading, Splits
from small_data_ssl.own import bundles, cache
from small_data_ssl.own.archives import unzip
from small_data_ssl.own.files import DRAFTS, TABLES, UNZIPPED, files_in, is_image, subfolders
from small_data_ssl.own.layouts import list_folder, list_our_table
from small_data_ssl.own.outputs import sign
from small_data_ssl.own.table import Entry, Layout, is_our_table
from small_data_ssl.tables import read_table, write_csv


def for_pictures(source: str, how: Reading) -> Images:
    """One file, or the training images of a set, or whichever it has."""
    if is_image(source) and (path := Path(os.path.abspath(source))).is_file():
        return cache.load(Layout(path, "one image", [Entry(path.name)]), how)["train"]
    _, splits = next(each_task(source, how._replace(group_column="none")))
    return splits.get("train") or next(iter(splits.values()))


def is_vtab(source: str, folder: Path) -> bool:
    return (root := as_given(source, folder)).is_dir() and bool(bundles.vtab_tasks(unwrap(root)))


def tasks(source: str, how: Reading) -> dict[str, Callable[[], Splits]]:
    """For each task of a source, a function that loads its splits. Only VTAB has several."""

    def load(read: Callable[[], Layout]) -> Splits:
        return cache.load(settled(read(), how), how)

    return {name: partial(load, read) for name, read in layouts(source, how).items()}


def layouts(source: str, how: Reading) -> dict[str, Callable[[], Layout]]:
    """For each task of a source, a function that reads it into a table."""
    if how.bands and not re.fullmatch(r" *\d+( *, *\d+ *, *\d+)? *", how.bands):
        raise InputError(f"--bands takes three numbers, such as 3,2,1, or one, not '{how.bands}'")
    if (given := as_given(source, how.cache)).is_file():
        if given.suffix.lower() == ".npz":
            return {given.stem: partial(bundles.list_arrays, given, how.label_column)}
        if is_our_table(read_table(given).header):
            return {given.stem: partial(list_our_table, given, how)}
        return {given.parent.name: partial(list_folder, given, how)}
    if found := bundles.vtab_tasks(root := unwrap(given)):
        return {task.name: partial(bundles.list_vtab, task) for task in found}
    if (root / "val/val_annotations.txt").exists():
        return {root.name: partial(bundles.list_tiny_imagenet, root)}
    wrappers = enumerate(root.parents[: len(root.parts) - len(given.parts)], start=1)
    above = ["../" * up + name for up, folder in wrappers for name in files_in(folder)]
    return {root.name: partial(list_folder, root, how, above)}


def settled(layout: Layout, how: Reading, draft: Path | None = None) -> Layout:
    """If the layout is in doubt, write it as a draft and stop."""
    if not layout.doubt:
        return layout
    name = f"{layout.root.name}-{digest(layout.root, layout.entries)[:6]}.csv"
    path = draft or how.cache / DRAFTS / name
    if draft or not path.exists():  # the user may have begun to correct it
        write_csv(path, [*layout.rows(path).values()])
        sign(path)
    way = f"You can correct the draft of the set's table, and give --data {shlex.quote(str(path))}"
    raise InputError(f"{layout.source}: {layout.doubt}. {way}")


def as_given(source: str, folder: Path) -> Path:
    """The source's folder, table or .npz. A zip is first unzipped into the cache's folder."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it {', '.join(NAMED)}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook; save its table as CSV UTF-8")
    is_open = path.is_dir() or path.suffix.lower() in (*TABLES, ".npz")
    return Path(os.path.abspath(path if is_open else unzip(path, folder / UNZIPPED)))


def unwrap(folder: Path) -> Path:
    """Go down through folders that only hold one other folder."""
    while len(inside := subfolders(folder)) == 1:
        if bundles.is_vtab_task(folder) or any(map(is_image, files_in(folder))):
            break
        folder = inside[0]
    return folder
