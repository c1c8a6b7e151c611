"""Any image source -> uint8 tensors, decoded once and cached.

A source is a name (tiny-imagenet, cifar10, vtab, shapes), a folder, or a zip of a folder.
docs/data.md lists the layouts. The other scripts call this when they need images. To fill the cache
ahead of time, such as before going offline:

    python prepare.py tiny-imagenet vtab
"""

import json
import math
import os
import pickle
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

import machine
from archives import DOWNLOADS, download, unzip
from plumbing import InputError, Parser, atomic, bounded, digest, launch, locked, note, progress
from shapes import draw_shapes

UNLABELLED = -1
DECODED, UNZIPPED = "cache-decoded", "cache-unzipped"  # never data, even if the cache is among it
Listing = dict[str, list[tuple[str, int]]]  # split -> (name, label) of each image


@dataclass
class Images:
    """Some of a source's images. Choosing among them copies no pixels, so any size fits."""

    store: np.ndarray | Tensor  # (all, 3, S, S), uint8: memory-mapped, or on a GPU
    rows: Tensor  # (N,), which of the store's these are
    labels: Tensor  # (N,), a class index or UNLABELLED
    names: np.ndarray  # (N,), paths within the source

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Tensor) -> "Images":
        return Images(self.store, self.rows[which], self.labels[which], self.names[which.numpy()])

    @property
    def pixels(self) -> Tensor:
        """(N, 3, S, S), uint8: a copy, on the store's device."""
        if isinstance(self.store, Tensor):
            return self.store[machine.send(self.rows, self.store.device)]
        return torch.from_numpy(self.store[self.rows.numpy()])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.store.shape[1:]

    def split(self, size: int) -> Iterator[Tensor]:
        """The pixels, `size` images at a time."""
        return (self[part].pixels for part in torch.arange(len(self)).split(size))

    def to(self, device: torch.device) -> "Images":
        """On the device if there is room. Otherwise they stay, and go there batch by batch."""
        if not 0 < math.prod(self.shape) <= machine.room_for_images(device):
            return self
        return Images(self.pixels.to(device), torch.arange(len(self)), self.labels, self.names)

    def fingerprint(self) -> int:
        """The pixels' CRC-32. Past 2 GB, that of an evenly spaced sample."""
        crc, stride = 0, 1 + math.prod(self.shape) // 2**31
        for pixels in self[torch.arange(0, len(self), stride)].split(100):
            crc = zlib.crc32(pixels.cpu().numpy().data, crc)
        return crc

    def labelled(self) -> "Images":
        known = self.labels != UNLABELLED
        return self if known.all() else self[known]


# What the other scripts ask for -------------------------------------------------------------------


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


def place_in_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each image: how many of its class come before it, and how many its class has."""
    _, group, sizes = labels.unique(return_inverse=True, return_counts=True)
    return group.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[group], sizes[group]


def hold_out(images: Images) -> tuple[Images, Images]:
    """Every fifth image of each class, up to 50 of it, becomes validation data."""
    place, _ = place_in_class(images.labels)
    held = (place % 5 == 4) & (place < 250) & (images.labels != UNLABELLED)
    if not held.any():
        return images, images[held]
    note(f"no labelled validation split: holding out {int(held.sum())} of {len(images)} images")
    return images[~held], images[held]


def halves(images: Images, most: int = 10_000) -> tuple[Images, Images]:
    """kNN's reference and queries: the first and second half of each class, `most` in all."""
    place, size = place_in_class(images.labels)
    size = size.clamp(max=max(2, most // max(1, len(images.labels.unique()))))
    first = place < (size + 1) // 2
    return images[first], images[~first & (place < size)]


# Finding the images -------------------------------------------------------------------------------

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm"}
SUFFIXES |= {".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_FOLDERS |= {"val": "val", "valid": "val", "validation": "val"}
VTAB_LISTS = {"train": "train800", "val": "val200", "trainval": "train800val200", "test": "test"}


def find_tasks(source: str, size: int, cache: Path) -> dict[str, Callable[[], dict[str, Images]]]:
    """For each task of a source, a function that loads its splits. Only VTAB has several."""
    if source == "shapes":
        return {source: partial(load_shapes, size, cache)}
    if source == "cifar10":
        return {source: partial(load_cifar10, size, cache)}
    root = locate(source, cache)
    if tasks := vtab_tasks(root):
        return {task.name: partial(load_files, task, list_vtab, size, cache) for task in tasks}
    lister = list_tiny_imagenet if (root / "val/val_annotations.txt").exists() else list_folder
    return {root.name: partial(load_files, root, lister, size, cache)}


def locate(source: str, cache: Path) -> Path:
    """The source's folder: downloaded, unzipped, and inside any folders that only wrap it."""
    path = download(source, cache) if source in DOWNLOADS else Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source} does not exist, nor is it shapes, {', '.join(DOWNLOADS)}")
    return unwrap(Path(os.path.abspath(path if path.is_dir() else unzip(path, cache / UNZIPPED))))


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


# Decoding -----------------------------------------------------------------------------------------


def load_files(
    root: Path, lister: Callable[[Path], Listing], size: int, cache: Path
) -> dict[str, Images]:
    listing = lister(root)
    names = [name for entries in listing.values() for name, _ in entries]
    if not names:
        raise InputError(f"{root} holds no images")
    stats = [os.stat(path) if os.path.exists(path := f"{root}/{name}") else None for name in names]
    version = [stat and (stat.st_size, stat.st_mtime_ns) for stat in stats]
    return decode(root, version, listing, lambda name: Image.open(root / name), size, cache)


def decode(
    source: Path,
    version: object,
    listing: Listing,
    open_image: Callable[[str], Image.Image],
    size: int,
    cache: Path,
) -> dict[str, Images]:
    """The listing's splits, memory-mapped from the cache. A new `version` rebuilds the cache."""
    names = [name for entries in listing.values() for name, _ in entries]
    family = f"{size}px-{digest(str(source))}"
    pixels_path = cache / DECODED / f"{family}-{digest(names, version)}.uint8"
    report_path = pixels_path.with_suffix(".json")
    if not (report_path.exists() and pixels_path.exists()):
        with locked(pixels_path.with_name(family)):
            if not (report_path.exists() and pixels_path.exists()):  # unless we waited for it
                for old in pixels_path.parent.glob(f"{family}-*"):  # outdated, or left by a kill
                    old.unlink()
                with atomic(report_path) as report_file, atomic(pixels_path) as pixels_file:
                    report = write_pixels(pixels_file, names, open_image, size, source.name)
                    report_file.write_text(json.dumps(report))
    report = json.loads(report_path.read_text())
    skipped = report["skipped"]
    for name, reason in skipped.items():
        note(f"warning: skipped {source / name}: {reason}")
    for remark, affected in report["remarks"].items():
        note(f"warning: {len(affected)} images, such as {source / affected[0]}, {remark}")
    kept = {s: [entry for entry in listing[s] if entry[0] not in skipped] for s in listing}
    if empty := [split for split in listing if listing[split] and not kept[split]]:
        raise InputError(f"none of the {empty[0]} images of {source} could be read")
    counts = ", ".join(f"{len(entries)} {split}" for split, entries in kept.items())
    note(f"{source.name}: {counts} images; {len(skipped)} skipped")
    store = np.asarray(np.memmap(pixels_path, np.uint8, "r")).reshape(-1, 3, size, size)
    parts, splits = torch.arange(len(store)).split(list(map(len, kept.values()))), {}
    for split, rows in zip(kept, parts, strict=True):
        if kept[split]:
            paths, labels = zip(*kept[split], strict=True)
            splits[split] = Images(store, rows, torch.tensor(labels), np.array(paths, dtype=object))
    return splits


def write_pixels(
    path: Path, names: list[str], open_image: Callable[[str], Image.Image], size: int, title: str
) -> dict[str, Any]:
    """Write each readable image as 3 x size x size bytes, and report on those with a problem."""
    skipped: dict[str, str] = {}
    remarks: dict[str, list[str]] = {}
    deep: dict[str, list[tuple[int, str]]] = {}  # by kind of number: offset in the file, and name
    ranges: dict[str, tuple[float, float]] = {}

    def read(name: str) -> tuple[np.ndarray, str, str] | Exception:
        try:
            with open_image(name) as image:
                return fit(image, size)
        except Exception as error:  # a damaged file can make Pillow raise almost anything
            return error

    with open(path, "wb") as file, ThreadPool() as pool:
        results = progress(pool.imap(read, names, 32), f"decoding {title}", total=len(names))
        for result, name in zip(results, names, strict=True):
            if isinstance(result, Exception):
                skipped[name] = str(result)
                continue
            pixels, kind, remark = result
            if remark:
                remarks.setdefault(remark, []).append(name)
            if kind == "8-bit":
                file.write(pixels.tobytes())
                continue
            deep.setdefault(kind, []).append((file.tell(), name))
            low, high = ranges.get(kind, (np.inf, -np.inf))
            finite = pixels[np.isfinite(pixels)]
            ranges[kind] = float(finite.min(initial=low)), float(finite.max(initial=high))
            file.write(bytes(3 * size * size))
        # Deep grey images wait until their range is known. Scaling each one by its own range
        # would erase the differences in brightness between them.
        for kind, (low, high) in ranges.items():
            remark = f"are {kind} grey: {low:g} became black and {high:g} white"
            remarks[remark] = [name for _, name in deep[kind]]
            for offset, name in progress(deep[kind], f"scaling {title}"):
                with open_image(name) as image:
                    grey = (fit(image, size)[0] - low) / (high - low or 1)
                file.seek(offset)
                file.write(
                    3 * (255 * np.nan_to_num(grey).clip(0, 1)).round().astype("u1").tobytes()
                )
        file.flush()
        os.fsync(file.fileno())
    return {"skipped": skipped, "remarks": remarks}


def fit(image: Image.Image, size: int) -> tuple[np.ndarray, str, str]:
    """An image, upright and squashed to a square; its kind of number; and what was lost of it.

    The array is (3, S, S) uint8, or (S, S) float for grey images of more than 8 bits.
    """
    kind = {"I": "16- or 32-bit", "F": "floating-point"}.get(image.mode.split(";")[0], "8-bit")
    remark = ""
    if kind == "8-bit" and re.search(";16[BLN]", str(getattr(image, "tile", ""))):
        remark = "are 16-bit colour, of which Pillow reads only the high byte, so they may be dark"
    elif getattr(image, "is_animated", False) and image.format != "MPO":  # MPO: a camera's JPEG
        remark = "have several frames, of which only the first is used"
    image = ImageOps.exif_transpose(image)
    if kind != "8-bit":
        image = Image.fromarray(np.asarray(image, dtype=np.float32))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    else:
        image = image.convert("RGB")
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    return pixels.transpose(2, 0, 1) if kind == "8-bit" else pixels, kind, remark


# Sources that are not files -----------------------------------------------------------------------

SHAPES = {"train": 4000, "val": 1000, "test": 1000}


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


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Download and decode images ahead of time.")
    parser.add_argument("sources", nargs="+", help="tiny-imagenet, cifar10, vtab, shapes or paths")
    parser.add_argument("--image-size", type=bounded(int, 8), default=64, help="default: 64")
    parser.add_argument("--cache", type=Path, default="data", help="default: data")
    args = parser.parse_args(argv)
    for source in args.sources:
        for load in find_tasks(source, args.image_size, args.cache).values():
            load()


if __name__ == "__main__":
    launch(main)
