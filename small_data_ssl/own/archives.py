"""Unzipping a user's archive into the cache. Jobs that run side by side take turns."""

import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from small_data_ssl.cli import InputError, progress
from small_data_ssl.disk import digest, locked


def unzip(path: Path, into: Path) -> Path:
    """A changed zip replaces its old copy. The mark comes last, so half a copy does not count."""
    stat, folder = path.stat(), into / digest(str(path.resolve()))
    mark = folder / f".{digest(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, path.name)}"
    if not mark.exists():
        with locked(folder):
            if not mark.exists():  # unless we waited for it
                shutil.rmtree(folder, ignore_errors=True)
                extract(path, folder / path.stem)
                mark.touch()
    return folder / path.stem


def extract(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            folder.mkdir(parents=True)
            size = sum(member.file_size for member in archive.infolist())
            if size > (free := shutil.disk_usage(folder).free):
                room = f"{folder} has {free / 1e9:.3g} GB free; give --cache a folder elsewhere"
                raise InputError(f"{path} unzips to {size / 1e9:.3g} GB, and {room}")
            for member in progress(archive.infolist(), f"unzipping {path.name}"):
                member.filename = member.filename.replace("\\", "/")  # as Windows may write them
                with suppress(UnicodeError):  # macOS writes UTF-8, and does not say so
                    member.filename = member.filename.encode("cp437").decode()
                archive.extract(member, folder)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"{path} is neither a folder nor a readable zip: {error}") from error
