"""A source's pixels are decoded once, kept in one file, and memory-mapped from then on."""

import json
import os
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from small_data_ssl.cli import InputError, note
from small_data_ssl.data import Listing
from small_data_ssl.disk import DECODED, atomic, digest, locked
from small_data_ssl.images import UNLABELLED, Images, Reading, Splits
from small_data_ssl.own.decoding import Opener, as_rgb, write_pixels
from small_data_ssl.own.holdout import families, near_copies
from small_data_ssl.own.layouts import Layout

# Raise the number whenever the same file would give other pixels, or the report changes.
DECODER = 5


def load_files(root: Path, layout: Layout, how: Reading) -> Splits:
    version = [stamp(os.path.join(root, n)) for part in layout.splits.values() for n, _ in part]
    return decode(root, version, layout, root.joinpath, how)


def stamp(path: str | Path) -> tuple[int, int, int] | None:
    """Changes when the file does, even if a copy kept its size and its time of modification."""
    stat = os.stat(path) if os.path.exists(path) else None
    return stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def decode(source: Path, version: object, layout: Layout, opener: Opener, how: Reading) -> Splits:
    """The layout's splits, memory-mapped from the cache. A new `version` rebuilds the cache."""
    listing, size = layout.splits, how.size
    by_split = {split: [name for name, _ in entries] for split, entries in listing.items()}
    if not (names := [name for part in by_split.values() for name in part]):
        raise InputError(f"{source} holds no images")
    choices = [choice for choice in (how.bands, how.scales is not None) if choice]
    family = f"{size}px-{digest(str(source), *choices)}"
    key = digest(by_split, version, how.scales, DECODER)
    pixels_path = how.cache / DECODED / f"{family}-{key}.uint8"
    report_path = pixels_path.with_suffix(".json")
    if not (report_path.exists() and pixels_path.exists()):
        with locked(pixels_path.with_name(family)):
            if not (report_path.exists() and pixels_path.exists()):  # unless we waited for it
                opener(names[0])  # any archive is opened now, and not by each thread
                for old in pixels_path.parent.glob(f"{family}-*"):  # outdated, or left by a kill
                    old.unlink()
                with atomic(report_path) as report_file, atomic(pixels_path) as pixels_file:
                    report = write_pixels(pixels_file, names, opener, source.name, how)
                    if not report["keys"]:  # the fault may be this machine's, so keep no record
                        cause = f"{names[0]}: {report['skipped'][names[0]]}"
                        raise InputError(f"none of the images of {source} could be read; {cause}")
                    thumbnails = np.array(report.pop("thumbnails")).reshape(-1, 16, 16, 3)
                    report["copies"] = [] if layout.is_published else near_copies(thumbnails)
                    report_file.write_text(json.dumps(report))
    try:
        report = json.loads(report_path.read_text())
    except ValueError as error:
        raise InputError(f"{report_path} is damaged; delete it, and run this again") from error
    kept = {s: [e for e in listing[s] if e[0] not in report["skipped"]] for s in listing}
    most = max(label for entries in listing.values() for _, label in entries)
    layout = replace(layout, classes=layout.classes or [str(label) for label in range(most + 1)])
    say_what_was_read(source, layout, kept, report)
    if empty := [split for split in listing if listing[split] and not kept[split]]:
        raise InputError(f"none of the {empty[0]} images of {source} could be read")
    counts = list(map(len, kept.values()))
    if pixels_path.stat().st_size != sum(counts) * 3 * size * size:
        raise InputError(f"{pixels_path} is damaged; delete it, and run this again")
    store = np.asarray(np.memmap(pixels_path, np.uint8, "r")).reshape(-1, 3, size, size)
    original = partial(as_rgb, opener, how._replace(scales=report["scales"]))
    paths, labels = zip(*(entry for entries in kept.values() for entry in entries), strict=True)
    family_of = families(report["keys"], report["copies"], [*map(layout.groups.get, paths)])
    each = torch.tensor(labels), np.array(paths, object), torch.tensor(report["keys"]), family_of
    about = layout.classes, report["scales"], original, layout.is_published, layout.advice
    images = Images(*(store, rows := torch.arange(len(store)), *each, *about))
    return {s: images[part] for s, part in zip(kept, rows.split(counts), strict=True) if len(part)}


def say_what_was_read(source: Path, layout: Layout, kept: Listing, report: dict[str, Any]) -> None:
    counts = ", ".join(f"{len(entries)} {split}" for split, entries in kept.items())
    note(f"{source.name}: read as {layout.kind}: {counts} images; {len(report['skipped'])} skipped")
    for split, entries in kept.items():
        sizes = Counter(label for _, label in entries)
        unlabelled = sizes.pop(UNLABELLED, 0)
        parts = [f"{layout.classes[label]} {sizes[label]}" for label in sorted(sizes)]
        if len(parts) > 40:
            parts[5:] = [f"and so on, with {min(sizes.values())} to {max(sizes.values())} each"]
        said = [f"{len(sizes)} class{'es' if len(sizes) > 1 else ''} ({', '.join(parts)})"]
        said = (said if sizes else []) + ([f"{unlabelled} unlabelled"] if unlabelled else [])
        note(f"  {split}: {' and '.join(said)}")
    for what, names in layout.left_out.items():
        places = sorted({"".join(name.removeprefix("../").partition("/")[:2]) for name in names})
        if names:
            more = " and others" if len(places) > 5 else ""
            note(f"  left out: {len(names)} {what} ({', '.join(places[:5])}{more})")
    for name, reason in report["skipped"].items():
        note(f"warning: skipped {source / name}: {reason}")
    for remark, affected in report["remarks"].items():
        note(f"warning: {len(affected)} images, such as {source / affected[0]}, {remark}")
