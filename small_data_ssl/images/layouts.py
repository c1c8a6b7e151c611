"""Which files of a folder are images, and the split and label of each. See docs/data.md."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from small_data_ssl.images.store import UNLABELLED
from small_data_ssl.plumbing import InputError, note

Listing = dict[str, list[tuple[str, int]]]  # split -> (name, label) of each image
DECODED, UNZIPPED = "cache-decoded", "cache-unzipped"  # never data, even if the cache is among it
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm"}
SUFFIXES |= {".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_FOLDERS |= {"val": "val", "valid": "val", "validation": "val"}
VTAB_LISTS = {"train": "train800", "val": "val200", "trainval": "train800val200", "test": "test"}


def unwrap(folder: Path, classes: Collection[str] = ()) -> Path:
    """Go down through folders that only hold one other folder, unless that is a known class."""
    while len(inside := subfolders(folder)) == 1 and inside[0].name not in classes:
        files = (file for file in folder.iterdir() if is_visible(file.name))
        if is_vtab_task(folder) or any(file.suffix.lower() in SUFFIXES for file in files):
            break
        folder = inside[0]
    return folder


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", DECODED, UNZIPPED)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_visible(path.name) and path.is_dir())


def image_files(folder: Path, quiet: bool = False) -> list[str]:
    """The sorted paths, relative to `folder`, of all images below it."""

    def refuse(error: OSError) -> None:
        raise error  # os.walk would pass over a folder that it cannot read

    images: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = filter(is_visible, folders)
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for file in filter(is_visible, files):
            is_image = os.path.splitext(file)[1].lower() in SUFFIXES
            (images if is_image else others).append(prefix + file)
    if others and not quiet:
        note(f"{folder}: ignoring {len(others)} files with no image suffix, such as {min(others)}")
    return sorted(images)


def list_folder(root: Path) -> Listing:
    """Class folders or loose images, either in `root` or in its train/, val/ and test/."""
    splits = {SPLIT_FOLDERS.get(folder.name.lower()): folder for folder in subfolders(root)}
    if "train" in splits and splits.keys() & {"val", "test"}:  # alone, train/ may be a class
        folders = {split: folder for split, folder in splits.items() if split}
        for unused in sorted(set(subfolders(root)) - set(folders.values())):
            note(f"{root}: ignoring {unused.name}/, which is not one of the splits")
    else:
        folders = {"train": root}
    classes = [folder.name for folder in subfolders(unwrap(folders["train"]))]
    folders = {split: unwrap(folder, classes) for split, folder in folders.items()}
    files = {split: image_files(folder) for split, folder in folders.items()}
    found = {s: {name.split("/")[0] for name in files[s] if "/" in name} for s in files}
    if len(found["train"]) < 2:  # one folder, such as images/, is no labelling
        found = {split: set() for split in found}
    label = {name: i for i, name in enumerate(sorted(set().union(*found.values())))}
    listing = {}
    for split, folder in folders.items():
        if unseen := found[split] - found["train"]:
            note(f"warning: {folder} has classes with no training images: {sorted(unseen)}")
        if found[split] and (loose := sum("/" not in name for name in files[split])):
            note(f"{folder}: {loose} images outside the class folders count as unlabelled")
        prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        listing[split] = [
            (prefix + f, label.get(f.split("/")[0], UNLABELLED)) for f in files[split]
        ]
    return listing


def list_tiny_imagenet(root: Path) -> Listing:
    """Classes are in sorted order, validation images in the annotations'. test/ has no labels."""
    label = {folder.name: i for i, folder in enumerate(subfolders(root / "train"))}
    train = [f for f in image_files(root / "train", quiet=True) if "/" in f]
    # Many users have moved the validation images into class folders, so find them by name.
    moved = {name.split("/")[-1]: name for name in image_files(root / "val", quiet=True)}
    val = []
    for where, line in read_lines(root / "val/val_annotations.txt"):
        name, wnid, *_ = *line.split(), ""
        if wnid not in label:
            raise InputError(f"{where}: the class '{wnid}' has no folder in {root / 'train'}")
        val.append((f"val/{moved.get(name, f'images/{name}')}", label[wnid]))
    return {"train": [(f"train/{f}", label[f.split("/")[0]]) for f in train], "val": val}


def is_vtab_task(folder: Path) -> bool:
    return any((folder / f"{name}.txt").exists() for name in ("train800", "train800val200"))


def vtab_tasks(root: Path) -> list[Path]:
    return [root] if is_vtab_task(root) else list(filter(is_vtab_task, subfolders(root)))


def list_vtab(task: Path) -> Listing:
    listing: Listing = {}
    for split, name in VTAB_LISTS.items():
        listing[split] = []
        for where, line in read_lines(task / f"{name}.txt"):
            match = re.fullmatch(r"(.+?)\s+([0-9]+)", line)
            if not match:
                raise InputError(f"{where}: expected a path, a space and a class number: {line!r}")
            listing[split].append((match[1].replace("\\", "/"), int(match[2])))
        if not listing[split]:
            raise InputError(f"{task / name}.txt lists no images")
    return listing


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place for error messages."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    return [(f"{path}, line {i}", line.strip()) for i, line in enumerate(lines, 1) if line.strip()]
