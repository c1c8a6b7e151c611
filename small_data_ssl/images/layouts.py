"""Any folder -> the split and the class of each image. docs/data.md states the rules."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from small_data_ssl.cli import InputError, note
from small_data_ssl.images.files import all_files, files_in, is_image, subfolders
from small_data_ssl.images.labels import TABLES, Column, Finder, Sheet
from small_data_ssl.images.masks import find_masks
from small_data_ssl.images.names import Folder, are_numbered, folder_classes, folder_splits
from small_data_ssl.images.store import AS_IS, UNLABELLED, Reading
from small_data_ssl.tables import read_table

Listing = dict[str, list[tuple[str, int]]]  # split -> (name, label) of each image
CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()


@dataclass
class Layout:
    """A source's images, with what there is to say about them."""

    kind: str
    splits: Listing
    classes: Sequence[str] = ()  # by default, the labels' numbers
    left_out: dict[str, list[str]] = field(default_factory=dict)  # what they are -> files
    groups: Column = field(default_factory=dict)  # image -> its patient, slide or the like
    is_published: bool = False


def unwrap(folder: Path) -> Path:
    """Go down through folders that only hold one other folder."""
    while len(inside := subfolders(folder)) == 1:
        if is_vtab_task(folder) or any(map(is_image, files_in(folder))):
            break
        folder = inside[0]
    return folder


def is_vtab_task(folder: Path) -> bool:
    return any((folder / f"{name}.txt").exists() for name in ("train800", "train800val200"))


def image_files(folder: Path, quiet: bool = False) -> list[str]:
    """The sorted paths, relative to `folder`, of all images below it."""
    files = all_files(folder)
    if not quiet and (others := [name for name in files if not is_image(name)]):
        note(f"{folder}: ignoring {len(others)} files with no image suffix, such as {others[0]}")
    return list(filter(is_image, files))


def list_folder(
    root: Path, how: Reading = AS_IS, table: str | None = None, above: Sequence[str] = ()
) -> Layout:
    """`table` is one that was given as the source, and the files `above` lie in wrappers."""
    column = how.label_column
    files = [*above, *all_files(root)]
    images = [name for name in files if is_image(name)]
    masks = find_masks(root, images)
    images = [name for name in images if name not in masks] + named_outside(root, table)
    parent = {name: tuple(name.split("/")[:-1]) for name in images}
    places = folder_splits(set(parent.values()))
    splits = {name: places[parent[name]][0] for name in images}
    has_train_folder = "train" in splits.values()

    sheets = read_sheets(root, files, splits, table, is_needed=bool(column))
    for sheet in sorted(sheets, key=lambda sheet: sheet.is_submission):
        sheet.check_splits()
        for image, row in sheet.rows:
            if splits[image] == "" or (splits[image] == "train" and not sheet.is_submission):
                splits[image] = sheet.split_in(row) or splits[image]
    listed = {image for sheet in sheets if sheet.name == table for image, _ in sheet.rows}
    is_strict = bool(table) or has_train_folder
    evaluation = "test" if "val" in splits.values() else "val"
    for name, split in splits.items():
        if table and split in ("", "train") and name not in listed:
            splits[name] = ""
        elif split == "eval" or (not split and (name in listed or not is_strict)):
            splits[name] = evaluation if split else "train"

    folders = {name: places[parent[name]][1] for name in images if splits[name]}
    labels, kind = find_labels(root, splits, folders, sheets, column, table)
    layout = arrange(root, kind, splits, labels)
    layout.groups = {k: v for s in sheets for k, v in s.groups(how.group_column, labels).items()}
    if how.group_column not in (None, "none") and not layout.groups:
        raise InputError(f"{root} has no table with groups under '{how.group_column}'")
    sizes = [len(layout.splits.get(split, ())) for split in ("train", "test")]
    layout.is_published = (layout.classes, sizes) == (CIFAR_CLASSES, [50_000, 10_000])
    used = {sheet.name for sheet in sheets}
    layout.left_out = {
        "masks": sorted(masks),
        "images with no row" if table else "images outside the splits": [
            name for name in images if not splits[name]
        ],
        "files that are no images": [n for n in files if not is_image(n) and n not in used],
    }
    return layout


def named_outside(root: Path, table: str | None) -> list[str]:
    """A table that is the source may also give paths that leave its folder."""
    cells = (
        (c.strip() for row in read_table(root / table).rows.values() for c in row) if table else ()
    )
    paths = {os.path.normpath(root / c.replace("\\", "/")) for c in cells if is_image(c)}
    outside = (path for path in paths if not path.startswith(f"{root}{os.sep}"))
    return sorted(Path(os.path.relpath(p, root)).as_posix() for p in outside if os.path.isfile(p))


def read_sheets(
    root: Path, files: list[str], splits: dict[str, str], table: str | None, is_needed: bool
) -> list[Sheet]:
    """The tables that name these images. One that does not is passed over, and the cause said."""
    stems = {name.rpartition(".")[0].rpartition("/")[2] for name in splits}
    names = [name for name in files if name.lower().endswith(TABLES) or name == table]
    names = [name for name in names if Path(name).stem not in stems or name == table]
    find, sheets, errors = Finder(splits if names else ()), [], []
    for name in names:
        try:
            sheets.append(Sheet(root, name, find, splits))
        except InputError as error:
            if name == table:
                raise
            errors.append(error)
    if errors and is_needed and not sheets:
        raise errors[0]
    for cause in errors[:3]:
        note(f"warning: not using a table: {cause}")
    for sheet in (sheet for sheet in sheets if sheet.strays):
        note(f"{sheet.path}: {len(sheet.strays)} rows have no image, such as '{sheet.strays[0]}'")
    return sheets


def find_labels(
    root: Path,
    splits: dict[str, str],
    folders: dict[str, Folder],
    sheets: list[Sheet],
    column: str | None,
    table: str | None,
) -> tuple[Column, str]:
    """Each image's class, and the layout's name. Class folders come before tables."""
    if column == "none":
        return {}, "images without labels"
    labels: Column = {}
    level = re.fullmatch("folder([1-9])", column or "")
    if level or not (table or (column and sheets)):
        by_split = defaultdict(set)
        for name, folder in folders.items():
            by_split[splits[name]].add(folder)
        found = folder_classes(root, by_split, int(level[1]) if level else None)
        labels = {n: found[splits[n], f] for n, f in folders.items() if (splits[n], f) in found}
    if column and not (labels or sheets) or level and not labels:
        raise InputError(f"{root} has no table or folders for --label-column {column}")
    if column and not (level or sheets):
        note(f"warning: {root} has no table, so --label-column is not used")
    classes, kind = set(labels.values()), "class folders" if labels else "images without labels"
    sheets = [sheet for sheet in sheets if not level and table in (None, sheet.name)]
    for sheet in sheets:
        if classes and all(image in labels for image, _ in sheet.rows):
            if rival := sheet.contradicts(labels, are_numbered(classes)):
                raise InputError(
                    f"the classes of {root} could be its folders or a column of {sheet.name}; "
                    f"choose with --label-column folder1 or --label-column {rival}"
                )
            note(f"{sheet.path}: the folders give the classes; --label-column would take a column")
        elif more := sheet.labels(column, classes):
            for image in (image for image in more if labels.get(image, more[image]) != more[image]):
                if not classes:
                    raise InputError(f"{sheet.path} and another table disagree about {image}")
            labels, kind = (
                more | labels,
                "class folders and a table" if classes else "a label table",
            )
        else:
            note(f"{sheet.path}: it gives no labels; its columns are {', '.join(sheet.header)}")
    if column and sheets and not labels:
        has = ", ".join(sheets[0].header)
        raise InputError(f"{sheets[0].path} has no labels under '{column}'; its columns are {has}")
    listed = {image for sheet in sheets for image, _ in sheet.rows}
    if sheets and (rowless := [name for name in folders if name not in listed]):
        note(f"{root}: {len(rowless)} images have no row, such as {rowless[0]}")
    return labels, kind


def arrange(root: Path, kind: str, splits: dict[str, str], labels: Column) -> Layout:
    """Classes are numbered in sorted order. unlabeled/ follows the training images."""
    labels = {name: c for name, c in labels.items() if splits[name] not in ("", "unlabelled")}
    classes = sorted(set(labels.values()))
    if "folders" not in kind and all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    if unseen := set(classes) - {c for name, c in labels.items() if splits[name] == "train"}:
        note(f"warning: {root} has classes with no training images: {sorted(unseen)}")
    number = {name: i for i, name in enumerate(classes)}
    listing: Listing = defaultdict(list)
    for name in sorted(filter(splits.get, splits), key=lambda name: splits[name] == "unlabelled"):
        split = "train" if splits[name] == "unlabelled" else splits[name]
        listing[split].append((name, number.get(labels.get(name, ""), UNLABELLED)))
    return Layout(kind + (", in splits" if len(listing) > 1 else ""), dict(listing), classes)
