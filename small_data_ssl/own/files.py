"""The files of a set, without hidden files and our own outputs, and without going in circles."""

import os
import re
from pathlib import Path

from small_data_ssl.cli import InputError
from small_data_ssl.disk import DECODED
from small_data_ssl.own.outputs import holds_results, is_signed
from small_data_ssl.own.table import is_our_table
from small_data_ssl.tables import read_table

UNZIPPED, DRAFTS = "cache-unzipped", "draft-tables"  # beside DECODED, within --cache
DEEPEST = 64
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm"}
SUFFIXES |= {".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
TABLES = (".csv", ".tsv", ".jsonl", ".txt")


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def subfolders(folder: Path) -> list[Path]:
    """This leaves out any link to a folder that the way here went through."""
    if len(folder.parts) > DEEPEST:
        raise InputError(f"{Path(*folder.parts[:6])}/... has folders over {DEEPEST} deep")
    names = {entry.name for entry in os.scandir(folder) if entry.is_dir()}
    names -= {"__MACOSX", DECODED, UNZIPPED, DRAFTS}
    found = [folder / name for name in sorted(names) if not name.startswith(".")]
    way = (folder, *folder.parents)
    links = (inner for inner in found if inner.is_symlink())
    back = {f for f in links if any(step.resolve().is_relative_to(f.resolve()) for step in way)}
    return [inner for inner in found if inner not in back and not holds_results(inner)]


def files_in(folder: Path) -> list[str]:
    names = {entry.name for entry in os.scandir(folder) if not entry.is_dir()}
    ours = {name for name in names if f".{name}.written" in names and is_signed(folder / name)}
    return sorted(name for name in names - ours if not name.startswith("."))


def all_files(folder: Path) -> list[str]:
    """The sorted paths, relative to `folder`, of all files below it."""
    below = [f"{inner.name}/{name}" for inner in subfolders(folder) for name in all_files(inner)]
    return sorted(files_in(folder) + below)


def holder(path: str) -> str:
    """The file that holds an image. For set.npz/train_images/7, that is set.npz."""
    return re.sub(r"(?i)(?<=\.npz)[/\\][^/\\]+[/\\][0-9]+$", "", path)


def files_of(table: Path) -> list[str]:
    """The files that a table may mean: those below its folder, and any whose paths it gives."""
    _, header, rows = read_table(table)
    root = Path(os.path.abspath(table)).parent
    cells = {cell.strip().replace("\\", "/") for row in [header, *rows.values()] for cell in row}
    paths = {os.path.normpath(root / holder(c)) for c in cells if is_image(c) or holder(c) != c}
    below = [] if is_our_table(header) else all_files(root)
    paths = {p for p in paths if not (below and p.startswith(os.path.join(root, "")))}
    others = (Path(os.path.relpath(path, root)) for path in paths if os.path.isfile(path))
    return below + sorted(path.as_posix() for path in others)


def refuse_as_run_folder(out: Path, source: Path) -> None:
    """A run's folder is never read as data, so the images in it would vanish from their set."""
    is_table = source.suffix.lower() in TABLES and source.is_file()
    root = (source.parent if is_table else source).resolve()
    is_inside = root in out.resolve().parents and out.is_dir()
    if is_inside and not holds_results(out) and any(map(is_image, all_files(out))):
        raise InputError(f"{out} holds images of {source}; give --out a folder of its own")
