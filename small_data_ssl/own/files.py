"""The files below a folder, without hidden litter and without going in circles."""

import os
from pathlib import Path

from small_data_ssl.cli import InputError
from small_data_ssl.disk import DECODED

UNZIPPED = "cache-unzipped"  # like DECODED, it is never data, even if the cache is among it
RESULTS = ".results"  # marks an experiment's folder, as its lock does a run's: never data either
DEEPEST = 64
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm"}
SUFFIXES |= {".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}


def visible(folder: Path) -> list[os.DirEntry[str]]:
    litter = "__MACOSX", DECODED, UNZIPPED
    return [e for e in os.scandir(folder) if not e.name.startswith(".") and e.name not in litter]


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def subfolders(folder: Path) -> list[Path]:
    """But for our own results, and links to a folder that the way here went through."""
    if len(folder.parts) > DEEPEST:
        raise InputError(f"{Path(*folder.parts[:6])}/... has folders over {DEEPEST} deep")
    found = sorted(Path(entry.path) for entry in visible(folder) if entry.is_dir())
    found = [f for f in found if not ((f / RESULTS).exists() or (f / ".last.pt.lock").exists())]
    way = (folder, *folder.parents)
    links = (inner for inner in found if inner.is_symlink())
    back = {f for f in links if any(step.resolve().is_relative_to(f.resolve()) for step in way)}
    return [inner for inner in found if inner not in back]


def files_in(folder: Path) -> list[str]:
    return [entry.name for entry in visible(folder) if not entry.is_dir()]


def all_files(folder: Path) -> list[str]:
    """The sorted paths, relative to `folder`, of all files below it."""
    below = [f"{inner.name}/{name}" for inner in subfolders(folder) for name in all_files(inner)]
    return sorted(files_in(folder) + below)
