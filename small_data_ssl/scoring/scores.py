"""The table that probe.py writes: its columns, VTAB's means, and a deficit's sensitivity score."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from small_data_ssl.plumbing import (
    InputError,
    locked,
    note,
    number,
    numbered_rows,
    printable,
    read_table,
    write_csv,
)

Row = dict[str, Any]

COLUMNS = ("checkpoint", "method", "n", "seed", "task", "protocol", "best", "last")
SETTING = (*COLUMNS[1:6], "flags", "arch", "image_size", "data", "pool", "layer")
IDENTITY = ("checkpoint", "epoch", "deficit", "teacher", *SETTING)  # of a measurement
SCORES = ("best", "last", "spread", "balanced", "sensitivity")
COUNTS = ("n", "seed", "epoch", "layer", "image_size", "shots", "train_images", "test_images")

VTAB_GROUPS = {
    "natural": "caltech101 cifar dtd oxford_flowers102 oxford_iiit_pet sun397 svhn".split(),
    "specialized": "eurosat patch_camelyon resisc45 diabetic_retinopathy".split(),
    "structured": (
        "clevr_count clevr_dist dmlab kitti dsprites_loc dsprites_ori smallnorb_azi smallnorb_ele"
    ).split(),
}


def vtab_means(rows: list[Row]) -> Iterator[Row]:
    """Group means and the mean over all 19 tasks, of one encoder's rows under one protocol."""
    groups = {f"mean_{group}": tasks for group, tasks in VTAB_GROUPS.items()}
    groups["mean"] = [task for tasks in VTAB_GROUPS.values() for task in tasks]
    for name, tasks in groups.items():
        if found := [row for row in rows if row["task"] in tasks]:
            # Under another name, so that no table can pass a partial mean off as VTAB-1k.
            partial = "" if len(found) == len(tasks) else f"_partial_{len(found)}_of_{len(tasks)}"
            scores: Row = {c: mean(row[c] for row in found) for c in ("best", "last")}
            scores |= {"task": name + partial, "train_images": "", "test_images": ""}
            scores |= {
                c: "" for c in ("spread", "balanced", "recall", "confusions") if c in found[0]
            }
            yield found[0] | scores


def file_name(row: Row) -> str:
    return row["checkpoint"].replace("\\", "/").rpartition("/")[2]


def with_sensitivity(rows: list[Row]) -> list[Row]:
    """The critical-periods paper's Eq. 1, on `last`: S = the clean twin's accuracy - this one's.

    The twin is the same file of a run that differs only by having no deficit, scored the same way.
    """

    def key(row: Row) -> tuple[str, ...]:
        return (file_name(row), *(os.path.normpath(str(row.get(c, ""))) for c in SETTING))

    clean = {key(row): float(row["last"]) for row in rows if not row.get("deficit")}
    return [
        row | {"sensitivity": f"{clean[key(row)] - float(row['last']):.2f}"}
        if row.get("deficit") and key(row) in clean
        else row
        for row in rows
    ]


def read(path: Path) -> list[Row]:
    if not path.exists() or not path.stat().st_size:
        return []
    rows = numbered_rows(path, COLUMNS, "a table of probe results")
    return [checked(row, f"{path}, row {line}") for line, row in rows.items()]


def checked(row: Row, where: str) -> Row:
    """As we wrote it, if a spreadsheet only changed how its numbers look."""
    if not row["method"].strip():
        raise InputError(f"{where} has no method, so it is no result; delete it")
    for column, cell in row.items():
        place = f"{where}, {column}"
        if column in ("n", "best", "last") or (cell and column in (*SCORES, *COUNTS)):
            if not math.isfinite(value := number(cell, place)):
                raise InputError(f"{place}: '{cell}' is not a number")
            if column in COUNTS and (value % 1 or re.search("[.,][0-9]{3}$", cell)):
                raise InputError(f"{place}: '{cell}' is not a plain whole number")
            row[column] = str(int(value)) if column in COUNTS else cell.replace(",", ".")
        elif column in IDENTITY and re.fullmatch(r"#[A-Z/0]+[?!]|#N/A|Err:[0-9]+", cell):
            raise InputError(f"{place}: '{cell}' is a spreadsheet's error, where there was text")
        elif column == "deficit" and cell:
            if not re.fullmatch("[0-9]+:[0-9]+", cell):
                raise InputError(f"{place}: '{cell}' is not START:EPOCHS")
            row[column] = ":".join(str(int(part)) for part in cell.split(":"))
    return row


def location(row: Row, column: str, table: Path) -> str:
    """Where a row's checkpoint or data really is, however it was typed; '' if that is not known."""
    noted = row.get(f"{column}_path")
    return os.path.realpath(table.resolve().parent / noted) if noted else ""


def is_same(old: Row, new: Row, table: Path) -> bool:
    def equal(column: str) -> bool:
        if all(places := [location(row, column, table) for row in (old, new)]):
            return places[0] == places[1]
        return os.path.normpath(old.get(column, "")) == os.path.normpath(new.get(column, ""))

    return all(map(equal, reversed(IDENTITY)))


def add(row: Row, path: Path) -> None:
    """Put a row in the file, in place of any earlier row for the same measurement."""
    row = row | {column: f"{row[column]:.2f}" for column in ("best", "last")}
    row = {column: printable(value) for column, value in row.items()}
    if row.get("deficit"):
        row = checked(row, str(path))
    with locked(path):
        others = []
        for old in read(path):
            if is_same(old, row, path):
                row = old | row  # with any cells that the user added
            else:
                others.append(old)
        if path.exists() and read_table(path).title:
            copy = shutil.copyfile(path, path.with_stem(f"{path.stem}_{int(path.stat().st_mtime)}"))
            note(f"{path} loses the lines above its header; {copy} keeps them")
        write_csv(path, with_sensitivity([*others, row]), COLUMNS)
