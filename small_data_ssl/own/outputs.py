"""Knowing our own outputs again, so that they are never read as data and only they are replaced."""

from pathlib import Path

from small_data_ssl.cli import InputError
from small_data_ssl.disk import digest

RESULTS = ".results"  # marks an experiment's folder


def sign(path: Path) -> None:
    """Keep a hidden checksum beside a file that we have written, to know it again."""
    path.with_name(f".{path.name}.written").write_text(digest(path.read_bytes()))


def is_signed(path: Path) -> bool:
    receipt = path.with_name(f".{path.name}.written")
    return receipt.exists() and receipt.read_text() == digest(path.read_bytes())


def require_replaceable(path: Path, flag: str) -> None:
    if path.exists() and path.stat().st_size and not is_signed(path):
        raise InputError(f"{path} is not as we wrote it, and would be lost; give another {flag}")


def holds_results(folder: Path) -> bool:
    """Whether it is the folder of an experiment or a run, or the runs/ that holds them."""
    if folder.name == "runs" and any(map(holds_results, folder.glob("*/"))):
        return True
    text = record.read_bytes() if (record := folder / "run.json").is_file() else b""
    return (folder / RESULTS).exists() or (b'"method"' in text and b'"config"' in text)
