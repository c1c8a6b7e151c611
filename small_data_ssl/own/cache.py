"""A source's pixels are decoded once, kept in one file, and memory-mapped from then on."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from small_data_ssl.cli import InputError
from small_data_ssl.data import kept
from small_data_ssl.disk import DECODED, atomic, digest
from small_data_ssl.images import LOOK, UNLABELLED, Images, Likeness, Reading, Splits
from small_data_ssl.own import check, copies
from small_data_ssl.own.bundles import image_in_array
from small_data_ssl.own.decoding import File, as_rgb, write_pixels
from small_data_ssl.own.files import holder
from small_data_ssl.own.table import Layout
from small_data_ssl.tables import Row

# Raise the number whenever the same file would give other pixels, or the report changes.
DECODER = 6


def stamp(path: str) -> tuple[int, int, int] | None:
    """Changes when the file does, even if a copy kept its size and its time of modification."""
    stat = os.stat(path) if os.path.exists(path) else None
    return stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def open_image(root: Path, name: str) -> File:
    path = root / name
    return path if holder(str(path)) == str(path) else image_in_array(path)


def mapped(path: Path, dtype: type, *shape: int) -> np.ndarray:
    if path.stat().st_size != np.prod(shape) * np.dtype(dtype).itemsize:
        raise InputError(f"{path} is damaged; delete it, and run this again")
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


def load(layout: Layout, how: Reading) -> Splits:
    """The layout's splits. They are decoded again only if a file has changed."""
    source, root, by_split = layout.source, layout.root, defaultdict(list)
    for entry in sorted(layout.entries, key=lambda entry: entry.split == "unlabelled"):
        if not entry.left_out:  # unlabeled/ follows the training images
            by_split["train" if entry.split == "unlabelled" else entry.split].append(entry)
    if not (names := [entry.file for entries in by_split.values() for entry in entries]):
        raise InputError(f"{source} holds no images")
    version = [*map(stamp, dict.fromkeys(holder(os.path.join(root, name)) for name in names))]
    stem = f"{how.size}px-{digest(str(source), how.bands, how.scales is None)}"
    path = how.cache / DECODED / f"{stem}-{digest(names, version, how.scales, DECODER)}.uint8"
    looks_path, opener = path.with_suffix(".looks"), partial(open_image, root)

    def decode() -> Row:
        for old in path.parent.glob(f"{stem}-*"):  # these are outdated, or were left by a kill
            old.unlink()
        with atomic(path) as pixels, atomic(looks_path) as looks:
            report = write_pixels(pixels, looks, names, opener, source.name, how)
            if not report["keys"]:  # the fault may be this machine's, so keep no record
                cause = f"{names[0]}: {report['skipped'][names[0]]}"
                raise InputError(f"none of the images of {source} could be read; {cause}")
        return report

    report = kept(path.with_suffix(".json"), decode, path, looks_path)
    read = {s: [e for e in part if e.file not in report["skipped"]] for s, part in by_split.items()}
    check.say_what_was_read(layout, read, report, how.size)
    if empty := [split for split in read if not read[split]]:
        raise InputError(f"none of the {empty[0]} images of {source} could be read")
    entries, keys = [entry for part in read.values() for entry in part], report["keys"]
    families, likeness = torch.tensor(keys), None
    if not layout.is_published:  # the search has its own file, so a failure loses no decoding
        looks = mapped(looks_path, np.float32, len(keys), copies.WIDTH)
        found = kept(
            path.with_suffix(".copies"), lambda: [x.tolist() for x in copies.search(looks)]
        )
        likeness = Likeness(looks[:, :LOOK], *map(np.array, found))
        families = copies.families(keys, likeness, [entry.group for entry in entries])
    number = {name: i for i, name in enumerate(layout.classes)}
    images = Images(
        store=mapped(path, np.uint8, len(keys), 3, how.size, how.size),
        rows=torch.arange(len(keys)),
        labels=torch.tensor([number.get(entry.label, UNLABELLED) for entry in entries]),
        names=np.array([entry.file for entry in entries], object),
        keys=torch.tensor(keys),
        families=families,
        classes=layout.classes,
        scales=report["scales"],
        original=partial(as_rgb, opener, how._replace(scales=report["scales"])),
        is_published=layout.is_published,
        advice=layout.advice,
        likeness=likeness,
    )
    parts = images.rows.split([*map(len, read.values())])
    return {split: images[part] for split, part in zip(read, parts, strict=True)}
