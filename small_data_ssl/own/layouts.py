"""Any folder -> the split and the class of each image. docs/data.md states the rules."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path

from small_data_ssl.cli import InputError, note
from small_data_ssl.data import CIFAR_CLASSES, Listing
from small_data_ssl.images import UNLABELLED, Reading
from small_data_ssl.own.files import all_files, files_in, is_image, subfolders
from small_data_ssl.own.labels import Column, Finder, Sheet, is_table, one_spelling
from small_data_ssl.own.masks import find_masks
from small_data_ssl.own.names import Conflict, Folder, folder_classes, folder_splits
from small_data_ssl.tables import read_table

Folders = dict[str, Folder]  # image -> its folder, less any split's name


@dataclass
class Layout:
    """A source's images, with what there is to say about them."""

    kind: str
    splits: Listing
    classes: Sequence[str] = ()  # by default, the labels' numbers
    left_out: dict[str, list[str]] = field(default_factory=dict)  # what they are -> files
    groups: Column = field(default_factory=dict)  # image -> its patient, slide or the like
    is_published: bool = False
    advice: str = ""  # for a probe, if images have several labels


def unwrap(folder: Path) -> Path:
    """Go down through folders that only hold one other folder."""
    while len(inside := subfolders(folder)) == 1:
        if is_vtab_task(folder) or any(map(is_image, files_in(folder))):
            break
        folder = inside[0]
    return folder


def is_vtab_task(folder: Path) -> bool:
    return any((folder / f"{name}.txt").exists() for name in ("train800", "train800val200"))


def list_folder(root: Path, how: Reading, table: str = "", above: Sequence[str] = ()) -> Layout:
    """`table` is one that was given as the source, and the files `above` lie in wrappers."""
    column, files = how.label_column or "", [*above, *all_files(root)]
    images = [name for name in files if is_image(name)]
    masks = find_masks(root, images)
    images = [name for name in images if name not in masks]
    images += named_outside(root, table) if table else []
    parent = {name: tuple(name.split("/")[:-1]) for name in images}
    places = folder_splits(set(parent.values()))
    splits = {name: places[parent[name]][0] for name in images}
    sheets = tables_in(root, files, splits, table, column)
    splits = find_splits(root, splits, sheets, table)
    folders = {name: places[parent[name]][1] for name in images if splits[name]}
    labels, kind = find_labels(root, splits, folders, sheets, column, table)
    layout = arrange(root, kind, splits, labels)
    layout.advice = max((sheet.advice for sheet in sheets), default="")
    layout.groups = {k: v for s in sheets for k, v in s.groups(how.group_column, labels).items()}
    if how.group_column not in (None, "none") and not layout.groups:
        raise InputError(f"{root} has no table with groups under '{how.group_column}'")
    sizes = [len(layout.splits.get(split, ())) for split in ("train", "test")]
    layout.is_published = (layout.classes, sizes) == (CIFAR_CLASSES, [50_000, 10_000])
    used = {sheet.name for sheet in sheets}
    outside = [name for name in images if not splits[name]]
    layout.left_out = {
        "masks": sorted(masks),
        "images with no row" if table else "images outside the splits": outside,
        "files that are no images": [n for n in files if not is_image(n) and n not in used],
    }
    return layout


def named_outside(root: Path, table: str) -> list[str]:
    """A table that is the source may also give paths that leave its folder."""
    cells = (cell.strip() for row in read_table(root / table).rows.values() for cell in row)
    paths = {os.path.normpath(root / c.replace("\\", "/")) for c in cells if is_image(c)}
    outside = (path for path in paths if not path.startswith(f"{root}{os.sep}"))
    return sorted(Path(os.path.relpath(p, root)).as_posix() for p in outside if os.path.isfile(p))


def tables_in(root: Path, files: list[str], splits: Column, table: str, column: str) -> list[Sheet]:
    """The tables that name these images. One that names none is passed over, and the cause said."""
    stems = {name.rpartition(".")[0].rpartition("/")[2] for name in splits}
    names = [n for n in files if n == table or (is_table(n) and Path(n).stem not in stems)]
    home = f"{root.name}/" if any(name.startswith("../") for name in names) else ""
    find, sheets, causes = Finder(splits if names else (), home), [], []
    is_settled = table or re.fullmatch("none|folder[1-9]", column)
    for name in names:
        try:
            sheets.append(Sheet(root, name, find, splits))
        except InputError as error:
            if name == table or (isinstance(error, Conflict) and not is_settled):
                raise
            causes.append(error)
    if causes and column and not (sheets or is_settled):
        raise causes[0]
    for cause in causes[:3]:
        note(f"warning: not using a table: {cause}")
    return sheets


def find_splits(root: Path, by_folder: Column, sheets: list[Sheet], table: str) -> Column:
    """Each image's split, or '' if it is left out. What anything holds out is never trained on."""
    splits, named = dict(by_folder), [sheet for sheet in sheets if sheet.split]
    for sheet, other in permutations(named, 2):  # a test.csv of every image is no split
        if other.split not in ("", sheet.split) and set(sheet.images) > set(other.images):
            sheet.split = ""
    for sheet in sorted(sheets, key=lambda sheet: sheet.is_submission):
        for image, row in sheet.rows:
            if splits[image] == "" or (splits[image] == "train" and not sheet.is_submission):
                splits[image] = sheet.split_in(row) or splits[image]
    listed = {image for sheet in sheets if sheet.name == table for image in sheet.images}
    has_list = any(s.split == "train" and s.name.endswith(".txt") for s in sheets)
    is_strict = bool(table) or has_list or "train" in by_folder.values()
    sizes = Counter(splits.values())
    if not (is_strict or sizes["train"]) and 0 < 10 * sizes[""] < len(splits):
        left = f"{sizes['']} of {len(splits)} images"
        raise Conflict(f"the splits of {root} leave {left} to train on")
    for name, split in splits.items():
        if table and split in ("", "train") and name not in listed:
            splits[name] = ""
        elif split == "eval":
            splits[name] = "test" if sizes["val"] else "val"
        elif not split and (name in listed or not is_strict):
            splits[name] = "train"
    return splits


def find_labels(
    root: Path, splits: Column, folders: Folders, sheets: list[Sheet], column: str, table: str
) -> tuple[Column, str]:
    """Each image's class, and the layout's name. Class folders come before tables."""
    labels: Column = {}
    level = re.fullmatch("folder([1-9])", column)
    if level or not (table or column == "none" or (column and sheets)):
        by_split = defaultdict(set)
        for name, folder in folders.items():
            by_split[splits[name]].add(folder)
        found = folder_classes(root, by_split, int(level[1]) if level else None)
        labels = {n: found[splits[n], f] for n, f in folders.items() if (splits[n], f) in found}
    classes, kind = set(labels.values()), "class folders" if labels else "images without labels"
    sheets = [s for s in sheets if not level and column != "none" and table in ("", s.name)]
    for sheet in sheets:
        if sheet.images and not any(map(splits.get, sheet.images)) and sheet.choices():
            what = f"{sheet.images[0]} and others, which lie outside the splits of {root}"
            raise InputError(f"{sheet.path} labels {what}. Give --data that table, or one folder")
        if classes and all(image in labels for image in sheet.images):
            if rival := sheet.contradicts(labels):
                what = f"the classes of {root} could be its folders or a column of {sheet.name}"
                raise Conflict(what, "folder1", rival)
            note(f"{sheet.path}: the folders give the classes; --label-column would take a column")
        elif more := sheet.labels(column, classes):
            for image in (i for i in more if not classes and labels.get(i, more[i]) != more[i]):
                raise Conflict(f"{sheet.path} and another table disagree about {image}")
            labels, kind = more | labels, "class folders and " * bool(classes) + "a label table"
        elif sheet.others:
            note(sheet.advice or f"{sheet.path} gives no labels under {', '.join(sheet.header)}")
    if column not in ("", "none") and not (labels or any(sheet.advice for sheet in sheets)):
        has = f"; its columns are {', '.join(sheets[0].header)}" if sheets else ""
        raise InputError(f"{root} has no labels under '{column}'{has}")
    if column not in ("", "none") and not (level or sheets):
        note(f"warning: {root} has no table, so --label-column is not used")
    sizes = Counter(label for name, label in labels.items() if splits[name] == "train")
    if len(top := sizes.most_common(2)) > 1 and classes and not level:
        (large, many), (small, few) = top
        if few < 5 and many >= 20 * few:
            what = f"{large}/ has {many} images and {small}/ only {few}"
            raise Conflict(f"the folders of {root} look like no classes: {what}", "folder1", "none")
    listed = {image for sheet in sheets for image in sheet.images}
    if sheets and (rowless := [name for name in folders if name not in listed]):
        note(f"{root}: {len(rowless)} images have no row, such as {rowless[0]}")
    return labels, kind


def arrange(root: Path, kind: str, splits: dict[str, str], labels: Column) -> Layout:
    """Classes are numbered in sorted order. unlabeled/ follows the training images."""
    names = [name for name in labels if splits[name] not in ("", "unlabelled")]
    names.sort(key=lambda name: splits[name] != "train")  # so that its spellings are kept
    labels = dict(zip(names, one_spelling(labels[name] for name in names), strict=True))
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
