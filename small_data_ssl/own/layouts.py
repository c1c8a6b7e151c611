"""Any folder or table -> the split and the class of each image. docs/data.md states the rules."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from small_data_ssl.cli import InputError, note
from small_data_ssl.data import CIFAR_CLASSES
from small_data_ssl.images import Reading
from small_data_ssl.own.files import all_files, files_of, is_image
from small_data_ssl.own.groups import find_groups
from small_data_ssl.own.labels import (
    Column,
    Sheet,
    are_same_classes,
    finder,
    is_table,
    one_spelling,
)
from small_data_ssl.own.masks import find_masks, sign_in
from small_data_ssl.own.names import Conflict, are_numbered, folder_classes, folder_splits
from small_data_ssl.own.table import Entry, Layout

BY_FOLDER = re.compile("folder[1-9s]")  # the values of --label-column that name no column


def list_our_table(path: Path, how: Reading) -> Layout:
    """A table that prepare.py wrote, with any corrections. No folder's name counts here."""
    sheet = Sheet(path.parent, path.name, lambda cell: [cell] if cell else [], {})
    column = how.label_column or "label"
    splits = {image: sheet.split_in(row) or "train" for image, row in sorted(sheet.rows)}
    labels = {} if column == "none" else sheet.labels(column)
    if how.label_column not in (None, "none") and not (labels or sheet.advice):
        raise InputError(f"{path} has no labels under '{column}'; leave out --label-column")
    (reasons,) = sheet.under("left_out").values()
    left_out = dict(zip(sheet.images, reasons, strict=True))
    were_folders = all(f"/{label}/" in f"/{name}" for name, label in labels.items())
    kind = "a table of class folders" if labels and were_folders else "a table"
    return arrange(path, kind, splits, labels, left_out, [sheet], how)


def list_folder(source: Path, how: Reading, above: Sequence[str] = ()) -> Layout:
    """The source is a folder, or a table of its images. The files `above` lie in its wrappers."""
    root, table = (source, "") if source.is_dir() else (source.parent, source.name)
    files = files_of(source) if table else [*above, *all_files(root)]
    column, doubt = how.label_column or "", ""
    level = column if BY_FOLDER.fullmatch(column) else ""
    masks, likely = find_masks(root, images := [name for name in files if is_image(name)])
    # With --label-column folder1, a folder such as masks/ is a class if it may be one.
    likely = {n for n in likely if not (level and sign_in(n.rpartition("/")[0]))}
    masks |= likely
    parent = {name: tuple(name.split("/")[:-1]) for name in images if name not in masks}
    places = folder_splits(set(parent.values()))
    splits = {name: places[folder][0] for name, folder in parent.items()}
    sheets, labels, kind = [], {}, "images without labels"
    try:
        sheets = tables_in(root, files, splits, table, is_settled=bool(level) or column == "none")
        splits = find_splits(splits, sheets, table)
        folders = {name: places[parent[name]][1] for name in parent if splits[name]}
        if level or not (table or column == "none" or (column and sheets)):
            labels = folder_classes(splits, folders, level)
            kind = "class folders" if labels else kind
        if not level and column != "none":
            usable = [sheet for sheet in sheets if table in ("", sheet.name)]
            if more := table_labels(usable, column, labels, splits):
                labels, kind = more | labels, "class folders and " * bool(labels) + "a label table"
            if "NA" in more.values():
                doubt = "the label NA could be a class, or it could mark a missing label"
    except Conflict as conflict:
        doubt, splits = str(conflict), {name: splits[name] or "train" for name in parent}
        if BY_FOLDER.fullmatch(first := "".join(conflict.columns[:1])):
            labels = folder_classes(splits, {n: places[parent[n]][1] for n in parent}, first)
    if column not in ("", "none") and not (doubt or labels or any(s.advice for s in sheets)):
        has = "".join(f"; {s.name} has {', '.join(s.header)}" for s in sheets[:3])
        raise InputError(f"{root} has no labels under '{column}'{has}")
    if likely and not doubt:
        what = f"{len(likely)} files, such as {min(likely)}, seem to be masks"
        in_folder = sign_in(min(likely).rpartition("/")[0])
        doubt = what + ". If they are a class, give --label-column folder1" * bool(in_folder)
    used = {sheet.name for sheet in sheets}
    left_out = {name: "not an image" for name in files if not is_image(name) and name not in used}
    left_out |= {n: "no row" if table else "outside the splits" for n in parent if not splits[n]}
    left_out |= dict.fromkeys(sorted(masks), "a mask")
    layout = arrange(source, kind, splits, labels, left_out, sheets, how)
    layout.doubt = doubt or layout.doubt
    return layout


def tables_in(
    root: Path, files: list[str], splits: Column, table: str, is_settled: bool
) -> list[Sheet]:
    """The tables that name these images. For any other table, a warning gives the cause."""
    stems = {name.rpartition(".")[0].rpartition("/")[2] for name in splits}
    names = [n for n in files if n != table and is_table(n) and Path(n).stem not in stems]
    names = sorted([*names, table]) if table else names
    home = f"{root.name}/" if any(name.startswith("../") for name in names) else ""
    find, sheets, causes = finder(splits if names else (), home), [], []
    for name in names:
        try:
            if (sheet := Sheet(root, name, find, splits)).is_ours:
                raise InputError(f"{sheet.path} counts only if it is given as --data")
            sheets.append(sheet)
        except InputError as error:
            if name == table or (isinstance(error, Conflict) and not (is_settled or table)):
                raise
            causes.append(error)
    for cause in causes[:3]:
        note(f"warning: not using a table: {cause}")
    return sheets


def find_splits(by_folder: Column, sheets: list[Sheet], table: str) -> Column:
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
        raise Conflict(f"its splits leave {sizes['']} of {len(splits)} images to train on")
    for name, split in splits.items():
        if table and split in ("", "train") and name not in listed:
            splits[name] = ""
        elif split == "eval":
            splits[name] = "test" if sizes["val"] else "val"
        elif not split and (name in listed or not is_strict):
            splits[name] = "train"
    return splits


def table_labels(sheets: list[Sheet], column: str, by_folder: Column, splits: Column) -> Column:
    """The labels that tables give. Class folders come first, unless a table contradicts them."""
    labels: Column = {}
    classes, has_named = set(by_folder.values()), any(sheet.named_labels() for sheet in sheets)
    for sheet in sheets:
        own = [by_folder.get(image, "") for image in sheet.images]
        if not any(map(splits.get, sheet.images)):  # such as a table of the classes and their icons
            note(
                f"warning: {sheet.path} lists no image of the splits; to use it, give it as --data"
            )
        elif all(own):
            rivals = sheet.choices() if are_numbered(classes) else sheet.named_labels()
            if rivals and not any(are_same_classes(own, c) for c in sheet.columns.values()):
                what = f"the classes could be its folders, or a column of {sheet.name}"
                raise Conflict(what, *rivals, "folder1")
            note(f"{sheet.path}: the folders give the classes; --label-column would take a column")
        elif column or sheet.named_labels() or not has_named:
            for image, label in sheet.labels(column, classes).items():
                if labels.setdefault(image, label) != label and not classes:
                    raise Conflict(f"{sheet.path} and another table disagree about {image}")
    return labels


def arrange(
    source: Path,
    kind: str,
    splits: Column,
    labels: Column,
    left_out: Column,
    sheets: list[Sheet],
    how: Reading,
) -> Layout:
    """Classes are in sorted order: folders as text, and a table's numbers by their values."""
    used = {name: split for name, split in splits.items() if not left_out.get(name)}
    names = [name for name in labels if used.get(name) not in (None, "unlabelled")]
    names.sort(key=lambda name: used[name] != "train")  # so that its spellings are kept
    labels = dict(zip(names, one_spelling(labels[name] for name in names), strict=True))
    classes = sorted(set(labels.values()))
    if "folders" not in kind and all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    listed = {image for sheet in sheets for image in sheet.images}
    if sheets and (rowless := [name for name in used if name not in listed]):
        note(f"{source}: {len(rowless)} images have no row, such as {rowless[0]}")
    groups, doubt = find_groups(sheets, how.group_column, labels)
    columns = labels, splits, groups, left_out
    entries = [Entry(name, *(c.get(name, "") for c in columns)) for name in splits | left_out]
    sizes, advice = Counter(used.values()), max((sheet.advice for sheet in sheets), default="")
    is_cifar = (classes, sizes["train"], sizes["test"]) == (CIFAR_CLASSES, 50_000, 10_000)
    return Layout(source, kind, entries, classes, is_cifar, advice, doubt)
