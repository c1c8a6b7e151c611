"""What names say: the words in them, and which folders are splits and which are classes."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection

from small_data_ssl.cli import InputError

Folder = tuple[str, ...]  # a path's parts

SPLIT_FOLDERS = dict.fromkeys(("train", "training"), "train")
SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_FOLDERS |= dict.fromkeys(("test", "testing", "holdout"), "test")
SPLIT_FOLDERS |= dict.fromkeys(("eval", "evaluation"), "eval")  # val, or test if there is a val
SPLIT_FOLDERS |= dict.fromkeys(("unlabeled", "unlabelled", "unsupervised"), "unlabelled")
IMAGE_WORDS = {"image", "images", "img", "imgs"}
FILLER = IMAGE_WORDS | {"set", "data", "dataset", "split", "labeled", "labelled", "v"}
NO_CLASS = r"(data ?(set)?|image|img|example|sample|doc|figure|asset|src)s?"  # names of folders
LEVELS = {"folder1": "first level", "folder2": "second level", "folders": "whole path"}


class Conflict(InputError):
    """The files can be read in two ways. `columns` are values of --label-column that settle it."""

    def __init__(self, what: str, *columns: str) -> None:
        meant = (shlex.quote(c) + (f" (the {LEVELS[c]})" if c in LEVELS else "") for c in columns)
        super().__init__(what + f". Give --label-column {' or '.join(meant)}" * bool(columns))
        self.columns = columns


def words(name: str) -> list[str]:
    """'seg_TrainSet2017' -> seg, train, set."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_named(name: str) -> tuple[str, str]:
    """The split in a name, if any, and what else the name says: 'seg_train' -> train, seg."""
    found = [re.sub(r"(?<=...)(set|data|images)$", "", word) for word in words(name)]
    splits = {SPLIT_FOLDERS[word] for word in found if word in SPLIT_FOLDERS}
    if len(splits) > 1:  # train_unlabeled is unlabelled, and test_unlabeled is test
        splits -= {"train" if "train" in splits and "unlabelled" in splits else "unlabelled"}
    rest = " ".join(word for word in found if word not in SPLIT_FOLDERS and word not in FILLER)
    return splits.pop() if len(splits) == 1 else "", rest


def folder_splits(folders: Collection[Folder]) -> dict[Folder, tuple[str, Folder]]:
    """For each folder of images: its split or '', and its path with the split's name taken out."""
    inside: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            inside[folder[:depth]].add(name)
    found = {}

    def descend(folder: Folder, split: str, rest: Folder) -> None:
        found[folder] = split, rest
        has_folders = {name: (*folder, name) in inside for name in inside.get(folder, ())}
        named = splits_among(has_folders, alone=not split) if split in ("", "train") else {}
        for name in has_folders:
            inner, remainder = named.get(name, (split, name))
            descend((*folder, name), inner, (*rest, remainder) if remainder else rest)

    descend((), "", ())
    return {folder: found[folder] for folder in folders}


def splits_among(has_folders: dict[str, bool], alone: bool) -> dict[str, tuple[str, str]]:
    """Of folders side by side, those whose names differ only in the split: seg_train, seg_test.

    One such name alone may be a class. It is a split if it is not shaped like its neighbours.
    """
    named = {name: split_named(name) for name in has_folders}
    found = {name: n for name, n in named.items() if n == ("unlabelled", "")}
    named = {name: n for name, n in named.items() if name not in found}
    has_train = any(SPLIT_FOLDERS.get(name.lower()) == "train" for name in named)
    for name, (split, rest) in ((name, n) for name, n in named.items() if n[0]):
        partners = {other for other, same in named.values() if same == rest} - {"", split}
        alike = [n for n in named if n != name and has_folders[n] == has_folders[name]]
        could_be_class = rest or any(not words(n) or set(words(n)) - FILLER for n in alike)
        is_spare = split == "train" and name.lower() not in SPLIT_FOLDERS and has_train  # train2/
        if (partners or (alone and not could_be_class)) and not is_spare:
            found[name] = split, rest
    # Train Data/ and Final Test/ share no word. They are splits if each holds folders.
    loose = {name: n for name, n in named.items() if n[0] and has_folders[name]}
    is_divided = {"train"} < {split for split, _ in loose.values()} and 2 * len(loose) >= len(named)
    return found | loose if len(found) < 2 and is_divided else found


def class_depth(folders: Collection[Folder], known: Collection[str] = ()) -> int:
    """How many folders only wrap one other, which is not a known class."""
    depth = 0
    while len(names := names_at(folders, depth)) == 1 and names.isdisjoint(known):
        depth += 1
    return depth


def names_at(folders: Collection[Folder], depth: int) -> set[str]:
    return {folder[depth] for folder in folders if len(folder) > depth}


def are_numbered(names: Collection[str]) -> bool:
    """Whether they differ only in a number or a letter, as images_part_1 and images_part_2 do."""
    stems = {tuple(word for word in words(name) if len(word) > 1) for name in names}
    return len(stems) == 1 and bool(stem := stems.pop()) and not {"class", "label"} & set(stem)


def folder_classes(splits: dict[str, str], folders: dict[str, Folder], how: str) -> dict[str, str]:
    """Each image's class: its first folder past any wrappers, or what --label-column says."""
    by_split: dict[str, set[Folder]] = defaultdict(set)
    for name, folder in folders.items():
        by_split[splits[name]].add(folder)
    train, below = by_split.pop("train", set()), int(how[-1]) - 1 if how[-1:].isdigit() else 0
    depth = class_depth(train)
    classes = names_at(train, depth + below)
    if not how:
        if are_numbered(classes) and IMAGE_WORDS & set(words(min(classes))):
            return {}
        refuse_doubtful_classes([f[depth:] for n, f in folders.items() if splits[n] == "train"])
    if not classes and depth:  # one folder is a class only if another split has that class too
        others = {name for f in by_split.values() for name in names_at(f, class_depth(f))}
        classes, depth, below = names_at(train, depth - 1) & others, depth - 1, 0
    starts = {"train": depth + below}
    for split in by_split.keys() - {"unlabelled"}:
        at = class_depth(by_split[split], classes)
        starts[split] = at if names_at(by_split[split], at) & classes else at + below
    paths = {n: f[starts[splits[n]] :] for n, f in folders.items() if splits[n] in starts}
    return {n: "/".join(p) if how == "folders" else p[0] for n, p in paths.items() if p and classes}


def refuse_doubtful_classes(folders: list[Folder]) -> None:
    """Stop if the first level of the training images' folders may be something else."""
    sizes, pairs = Counter(f[0] for f in folders if f), {f[:2] for f in folders if f[1:]}
    if len(sizes) < 2:
        return
    (large, many), *_, (small, few) = sizes.most_common()
    inner, outer = Counter(pair[1] for pair in pairs), Counter(pair[0] for pair in pairs)
    shared = sorted(name for name, count in inner.items() if count > max(1, len(sizes) / 2))
    if len(shared) > 1 and any(map(words, shared)) or shared[:2] == ["0", "1"]:
        second = [] if are_numbered(shared) else ["folder2"]  # each sign01 is another sign
        what = f"{large}/ and the folders beside it each hold folders such as {shared[0]}/"
        raise Conflict(f"{what}, so either level could be the class", *second, "folders", "folder1")
    if outer[large] > 1 and (flat := sorted(sizes.keys() - outer.keys())):
        what = f"{large}/ holds {outer[large]} folders, but {flat[0]}/ beside it holds only images"
        raise Conflict(what, "folder2", "folder1")
    if {"train"} < {split_named(n)[0] for n in sizes} - {""} and len(sizes) <= 3:
        what = f"{' and '.join(sizes)} could be classes or splits"
        raise Conflict(f"{what}. If they are splits, name them train, val or test", "folder1")
    odd = [name for name in sizes if re.fullmatch(NO_CLASS, name, re.I)]
    if odd := odd or [small] * (few < 5 and many >= 20 * few):
        what = (
            f"{odd[0]}/, with {sizes[odd[0]]} of {len(folders)} images, does not look like a class"
        )
        raise Conflict(
            f"{what}. If the set is in one folder, give that as --data", "folder1", "none"
        )
