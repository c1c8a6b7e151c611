"""What names say: the words in them, and which folders are splits and which are classes."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from small_data_ssl.cli import InputError

Folder = tuple[str, ...]  # a path's parts

SPLIT_FOLDERS = dict.fromkeys(("train", "training"), "train")
SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_FOLDERS |= dict.fromkeys(("test", "testing", "holdout"), "test")
SPLIT_FOLDERS |= dict.fromkeys(("eval", "evaluation"), "eval")  # val, or test if there is a val
SPLIT_FOLDERS |= dict.fromkeys(("unlabeled", "unlabelled", "unsupervised"), "unlabelled")
IMAGE_WORDS = {"image", "images", "img", "imgs"}
FILLER = IMAGE_WORDS | {"set", "data", "dataset", "split", "labeled", "labelled", "v"}


class Conflict(InputError):
    """The files give evidence for two readings. We never pick one, but say what would settle it."""

    def __init__(self, what: str, *columns: str) -> None:
        flags = f"--label-column {' or '.join(map(shlex.quote, columns))}; or give " * bool(columns)
        table = "--data a table with lines such as 'file,label,split' and 'a/1.png,cat,train'"
        super().__init__(f"{what}. Give {flags}{table}")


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
    # Train Data/ and Final Test/ share no word. But toy_train/ and test_tube/ may be classes.
    loose = {name: n for name, n in named.items() if n[0] and (has_folders[name] or not n[1])}
    kinds = {split for split, _ in (named.values() if len(named) == 2 else loose.values())} - {""}
    if len(found) < 2 and {"train"} < kinds and 2 * len(loose) >= len(named):
        return found | {name: n for name, n in named.items() if n[0]}
    return found


def class_depth(folders: Collection[Folder], known: Collection[str] = ()) -> int:
    """How many folders only wrap one other, which is not a known class."""
    depth = 0
    while len(names := names_at(folders, depth)) == 1 and names.isdisjoint(known):
        depth += 1
    return depth


def names_at(folders: Collection[Folder], depth: int) -> set[str]:
    return {folder[depth] for folder in folders if len(folder) > depth}


def are_numbered(names: Collection[str]) -> bool:
    """Such as images_part_1 and images_part_2, or disk_a and disk_b."""
    stems = {tuple(word for word in words(name) if len(word) > 1) for name in names}
    return len(stems) == 1 and bool(stem := stems.pop()) and not {"class", "label"} & set(stem)


def folder_classes(
    root: Path, folders: dict[str, set[Folder]], level: int | None
) -> dict[tuple[str, Folder], str]:
    """The class of each split's folders: their first level past any wrappers, or the one given."""
    train = folders.get("train", set())
    depth = class_depth(train)
    classes = names_at(train, depth)
    if level:
        classes = names_at(train, depth + level - 1)
    else:
        refuse_repeated_classes(root, train, depth)
        if are_numbered(classes) and IMAGE_WORDS & set(words(min(classes))):
            return {}
    if not classes and depth:  # one folder is no labelling, unless another split shows it to be
        others = [names_at(f, class_depth(f)) for split, f in folders.items() if split != "train"]
        classes = {n for n in names_at(train, depth - 1) if any(n in other for other in others)}
    found: dict[tuple[str, Folder], str] = {}
    for split in folders.keys() - {"unlabelled"} if classes else ():
        is_settled = split == "train" and len(classes) > 1
        at = depth if is_settled else class_depth(folders[split], classes)
        if level and not names_at(folders[split], at) & classes or level and split == "train":
            at += level - 1
        found |= {(split, folder): folder[at] for folder in folders[split] if len(folder) > at}
    return found


def refuse_repeated_classes(root: Path, folders: Collection[Folder], depth: int) -> None:
    """site_a/cat and site_b/cat: either level could be the classes."""
    sets, pairs = sorted(names_at(folders, depth)), {f[depth : depth + 2] for f in folders}
    counts = Counter(inner for pair in pairs for inner in pair[1:])
    shared = sorted(name for name, count in counts.items() if count > max(1, len(sets) / 2))
    if len(shared) > 1 and any(map(words, shared)) or shared[:2] == ["0", "1"]:
        what = f"{root} holds {len(sets)} sets, such as {sets[0]}/ and {sets[1]}/, of the same"
        raise Conflict(f"{what} {len(shared)} classes, such as {shared[0]}", "folder2", "folder1")
