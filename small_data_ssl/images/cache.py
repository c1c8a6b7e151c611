"""A source's pixels are decoded once, kept in one file, and memory-mapped from then on."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from small_data_ssl.images.decoding import write_pixels
from small_data_ssl.images.layouts import DECODED, Listing
from small_data_ssl.images.store import Images
from small_data_ssl.plumbing import InputError, atomic, digest, locked, note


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
