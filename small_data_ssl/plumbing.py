"""What any command-line program needs: flags, one-line errors, progress bars, safe writes.

Nothing here is about self-supervised learning.
"""

import argparse
import csv
import hashlib
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from filelock import FileLock, Timeout  # comes with torch
from tqdm import tqdm

from small_data_ssl import spreadsheets


class InputError(Exception):
    """A mistake in the user's flags or files. Its message is one line."""


def flag(default: Any, help: str, **valid: Any) -> Any:
    """A dataclass field that is also a flag. `least` and `most`, or `choices`, limit it."""
    return field(default=default, metadata={"help": help, **valid})


Settings = TypeVar("Settings")
PARSED: list[tuple[object, set[str]]] = []  # kept apart, so that a Config holds only its fields


def parse(config: type[Settings], argv: list[str] | None = None) -> Settings:
    """Read a Config from the command line: the field `batch_size` is the flag --batch-size."""
    summary = (sys.modules[config.__module__].__doc__ or "").partition("\n")[0]
    parser, types = Parser(usage="%(prog)s [flags]", description=summary), get_type_hints(config)
    own, shared = map(parser.add_argument_group, ("this script's flags", "shared flags"))
    # A subclass that only overrides a default keeps the help and the limits of its parent.
    family: list[Any] = [parent for parent in reversed(config.__mro__) if is_dataclass(parent)]
    described = {f.name: f.metadata for parent in family for f in fields(parent) if f.metadata}
    for f in fields(family[-1]):
        about: Mapping[str, Any] = described.get(f.name, {})
        kind, *_ = get_args(types[f.name]) or [types[f.name]]  # the first of `int | None` or a pair
        options: dict[str, Any] = {"type": kind, "choices": about.get("choices")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif "least" in about:
            options["type"] = bounded(kind, about["least"], about.get("most", math.inf))
        if get_origin(types[f.name]) is tuple:
            options |= {"nargs": 2, "metavar": ("LOW", "HIGH")}
        text = about.get("help", "") + ("" if f.default is None else f" (default: {f.default})")
        group = shared if hasattr(family[0], f.name) else own
        group.add_argument(
            flag_name(f.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options
        )
    given = vars(parser.parse_args(argv))
    cfg = config(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()})
    PARSED.append((cfg, set(given)))
    return cfg


def typed(cfg: object) -> set[str]:
    """The fields that this Config's command line named, even if it gave them their defaults."""
    return next((names for parsed, names in PARSED if parsed is cfg), set())


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        super().__init__(*args, **options)

    def error(self, message: str) -> Any:
        raise InputError(message)  # one line, without argparse's page of usage


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def bounded(kind: Any, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            valid = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {valid}, not {text}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse's "invalid int value"
    return number


def launch(main: Callable[[], object]) -> None:
    """Run a script. What the user can put right ends in one line and a non-zero exit."""
    try:
        main()
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if cause := re.search(r".*(C(\+\+)? compiler|working triton).*", str(error)):
            sys.exit(f"error: cannot compile: {cause[0].strip()}; use --compile off")
        if not re.search("out of memory|can't allocate memory|not enough memory", str(error)):
            raise
        sys.exit("error: out of memory; try a smaller --batch-size")
    except KeyboardInterrupt:
        print("interrupted; what was saved is kept", file=sys.stderr)
        sys.exit(130)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write to the yielded path, which then becomes `path`. A kill never leaves half a file."""
    path = path.resolve() if path.is_symlink() else path  # or the link would become a plain file
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def rename(old: Path, new: Path) -> None:
    """Windows refuses while another program holds the file, as a virus scanner briefly does."""
    for wait in (0.1, 0.2, 0.5, 1, 2):
        try:
            old.replace(new)
            return
        except PermissionError:
            time.sleep(wait)
    raise PermissionError(f"cannot replace {new}; close any program that has it open")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Take turns at a file or folder with other processes. A killed process gives up its turn."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.resolve().with_name(f".{path.resolve().name}.lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        note(f"waiting for another process to finish with {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_quiet() -> bool:
    """Under torchrun, only the first process speaks."""
    return os.getenv("RANK", "0") != "0"


def note(message: str) -> None:
    if not is_quiet():
        tqdm.write(printable(message), file=sys.stderr)


def progress(items: Iterable[Any] | None, title: str, leave: bool = False, **options: Any) -> Any:
    """A progress bar, which redraws rarely when it goes to a file."""
    options |= {"mininterval": 0.2 if sys.stderr.isatty() else 30, "maxinterval": 60}
    return tqdm(items, printable(title), leave=leave, disable=is_quiet(), **options)


def digest(*parts: object) -> str:
    """A short name for some values, the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def printable(text: object) -> str:
    """A file's name may hold bytes that are no UTF-8. They become such as \\xe9."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows calls Unicode."""
    try:
        return (data := path.read_bytes()).decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_table(path: Path) -> spreadsheets.Table:
    """The one reader of label tables, results and logs."""
    try:
        return spreadsheets.parse(read_text(path))
    except csv.Error as error:
        raise InputError(f"{path} is no CSV file: {error}") from error


def numbered_rows(path: Path, columns: Sequence[str], kind: str) -> dict[int, dict[str, Any]]:
    """The rows of a table that has at least these columns, by their numbers in a spreadsheet."""
    try:
        title, header, rows = read_table(path)
    except InputError as error:
        raise InputError(f"{path} is not {kind}: {error}") from error
    if missing := [name for name in columns if name not in header]:
        first = ", ".join([*title, header][0])[:80]
        raise InputError(f"{path} is not {kind}: no column is '{missing[0]}'. It begins {first!r}")
    for i, name in enumerate(header):
        if not name or name in header[:i]:
            fault = f"repeats the heading '{name}'" if name else "has no heading"
            raise InputError(f"{path}: column {i + 1} {fault}; give it one of its own")
    return {i: dict(zip(header, row, strict=True)) for i, row in rows.items()}


def read_csv(path: Path, columns: Sequence[str], kind: str) -> list[dict[str, Any]]:
    """The rows of a table that has at least these columns."""
    return list(numbered_rows(path, columns, kind).values())


def number(text: str, where: str) -> float:
    """With a decimal point or a decimal comma."""
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        raise InputError(f"{where}: '{text}' is not a number") from None


def write_csv(path: Path, rows: list[dict[str, Any]], columns: Sequence[str] = ()) -> None:
    """`columns` first, then any others that the rows have. A missing value is an empty cell."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    with atomic(path) as partial, open(partial, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            ["" if x is None else spreadsheets.guarded(printable(x)) for x in line]
            for line in lines
        )
