"""Tables as spreadsheets save them, and cells that a spreadsheet leaves as text."""

import csv
import io
import re
from itertools import zip_longest
from typing import NamedTuple

csv.field_size_limit(2**30)  # a cell may hold a recall for each of many classes

NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"
FORMULA_OR_TIME = re.compile(rf"'*(?!{NUMBER}$|-inf$)([-=+@\t\r]|[0-9]+(:[0-9]+)+$)")


class Table(NamedTuple):
    title: list[list[str]]  # any rows above the header
    header: list[str]
    rows: dict[int, list[str]]  # by the number that a spreadsheet shows; each as wide as the header


def parse(text: str) -> Table:
    """The delimiter is the one that parts the most rows. The header is the first full row."""

    def split(delimiter: str) -> dict[int, list[str]]:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        return {i: row for i, row in enumerate(rows, start=1) if "".join(row).strip()}

    def fit(rows: dict[int, list[str]]) -> tuple[int, int]:
        return sum(len(row) > 1 for row in rows.values()), sum(map(len, rows.values()))

    rows = max(map(split, "\t;,"), key=fit)
    if not rows:
        return Table([], [], {})
    filled = {i: sum(bool(cell.strip()) for cell in row) for i, row in rows.items()}
    usual = sorted(filled.values())[len(filled) // 2]
    top = next(i for i in rows if filled[i] > usual / 2)
    columns = [c for c in zip_longest(*(rows[i] for i in rows if i >= top), fillvalue="") if any(c)]
    header, *body = ([unguarded(cell) for cell in row] for row in zip(*columns, strict=True))
    title, numbers = [rows[i] for i in rows if i < top], [i for i in rows if i > top]
    return Table(title, [name.strip() for name in header], dict(zip(numbers, body, strict=True)))


def guarded(text: str) -> str:
    """An apostrophe before what a spreadsheet would take for a formula or a time."""
    return f"'{text}" if FORMULA_OR_TIME.match(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA_OR_TIME.match(cell) else cell
