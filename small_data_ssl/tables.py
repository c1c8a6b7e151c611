"""CSV files as spreadsheets save them, with cells that a spreadsheet leaves as text."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from small_data_ssl.cli import InputError, printable
from small_data_ssl.disk import atomic

csv.field_size_limit(2**30)  # a cell may hold a recall for each of many classes

Row = dict[str, Any]

NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"
FORMULA_OR_TIME = re.compile(rf"'*(?!{NUMBER}$|-inf$)([-=+@\t\r]|[0-9]+(:[0-9]+)+$)")


class Table(NamedTuple):
    title: list[list[str]]  # any rows above the header
    header: list[str]
    rows: dict[int, list[str]]  # by the number that a spreadsheet shows; each as wide as the header


def parse(text: str) -> Table:
    """The delimiter is the one that parts the most rows. The header is the first full row."""

    def split(delimiter: str) -> dict[int, list[str]]:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        return {i: row for i, row in enumerate(rows, start=1) if "".join(row).strip()}

    def fit(rows: dict[int, list[str]]) -> tuple[int, int]:
        return sum(len(row) > 1 for row in rows.values()), sum(map(len, rows.values()))

    rows = max(map(split, "\t;,"), key=fit)
    if fit(rows)[0] <= len(rows) / 2 < fit(spaced := by_spaces(text))[0]:
        rows = spaced
    if not rows:
        return Table([], [], {})
    filled = {i: sum(bool(cell.strip()) for cell in row) for i, row in rows.items()}
    usual = sorted(filled.values())[len(filled) // 2]
    top = next(i for i in rows if filled[i] > usual / 2)
    columns = [c for c in zip_longest(*(rows[i] for i in rows if i >= top), fillvalue="") if any(c)]
    header, *body = ([unguarded(cell) for cell in row] for row in zip(*columns, strict=True))
    title, numbers = [rows[i] for i in rows if i < top], [i for i in rows if i > top]
    return Table(title, [name.strip() for name in header], dict(zip(numbers, body, strict=True)))


def by_spaces(text: str) -> dict[int, list[str]]:
    """Columns, or lines of "path label", in which a path or a label may hold spaces too."""
    lines = {i: line.strip() for i, line in enumerate(text.splitlines(), start=1) if line.strip()}
    rows = {i: re.findall(r"^.*?\.[A-Za-z]\w{1,3}(?!\S)|\S+", line) for i, line in lines.items()}
    if len(widths := {len(row) for row in [*rows.values()][1:]}) == 1:  # the first may be a title
        return {i: row if len(row) in widths else [lines[i]] for i, row in rows.items()}
    return {i: [first, " ".join(rest)] for i, (first, *rest) in rows.items()}


def parse_json_lines(text: str) -> Table:
    """Hugging Face's metadata.jsonl. A list becomes one cell, such as "ash,elm"."""

    def cell(value: Any) -> str:
        return ",".join(map(cell, value)) if isinstance(value, list) else str(value)

    lines = enumerate(text.split("\n"), start=1)
    records = {i: dict(json.loads(line)) for i, line in lines if line.strip()}
    header = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = {i: ["" if x.get(n) is None else cell(x[n]) for n in header] for i, x in records.items()}
    return Table([], header, rows)


def guarded(text: str) -> str:
    """An apostrophe before what a spreadsheet would take for a formula or a time."""
    return f"'{text}" if FORMULA_OR_TIME.match(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA_OR_TIME.match(cell) else cell


def read_text(path: Path) -> str:
    """Unicode if the bytes are that, however odd the text, and else a western Windows' code."""
    codes = ["utf_8", "utf_16", "cp1252"]
    texts = charset_normalizer.from_bytes(path.read_bytes(), threshold=math.inf, cp_isolation=codes)
    if not texts:
        raise InputError(f"{path} is not text that we can read; save it as UTF-8")
    return str(min(texts, key=lambda text: text.encoding == "cp1252"))


def read_table(path: Path) -> Table:
    """The one reader of label tables, results and logs."""
    try:
        return (parse_json_lines if path.suffix.lower() == ".jsonl" else parse)(read_text(path))
    except (csv.Error, ValueError, TypeError) as error:
        raise InputError(f"{path} is no table: {error}") from error


def numbered_rows(
    path: Path, columns: Sequence[str], kind: str, known: Sequence[str] = ()
) -> dict[int, Row]:
    """The rows of a table that has at least these columns, by their numbers in a spreadsheet.

    Their headings, and any that are `known`, may be in capitals.
    """
    try:
        title, header, rows = read_table(path)
    except InputError as error:
        raise InputError(f"{path} is not {kind}: {error}") from error
    header = [name.lower() if name.lower() in (*columns, *known) else name for name in header]
    if missing := [name for name in columns if name not in header]:
        first = ", ".join([*title, header][0])[:80]
        raise InputError(f"{path} is not {kind}: no column is '{missing[0]}'. It begins {first!r}")
    for i, name in enumerate(header):
        if not name or name in header[:i]:
            fault = f"repeats the heading '{name}'" if name else "has no heading"
            raise InputError(f"{path}: column {i + 1} {fault}; give it one of its own")
    return {i: dict(zip(header, row, strict=True)) for i, row in rows.items()}


def read_csv(path: Path, columns: Sequence[str], kind: str) -> list[Row]:
    """The rows of a table that has at least these columns."""
    return list(numbered_rows(path, columns, kind).values())


def number(text: str, where: str) -> float:
    """With a decimal point or a decimal comma."""
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        raise InputError(f"{where}: '{text}' is not a number") from None


def write_csv(path: Path, rows: list[Row], columns: Sequence[str] = ()) -> None:
    """`columns` first, then any others that the rows have. A missing value is an empty cell."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    with atomic(path) as partial, open(partial, "w", newline="", encoding="utf-8") as file:
        for line in lines:  # the writer quotes a cell's \r only if its own lines end in one
            cells = ["" if x is None else guarded(printable(x)) for x in line]
            csv.writer(text := io.StringIO()).writerow(cells)
            file.write(text.getvalue().removesuffix("\r\n") + "\n")
