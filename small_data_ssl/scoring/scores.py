"""The table that probe.py writes: its columns, VTAB's means, and a deficit's sensitivity score."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from small_data_ssl.plumbing import locked, number, read_csv, write_csv

Row = dict[str, Any]

COLUMNS = ("checkpoint", "method", "n", "seed", "task", "protocol", "best", "last")
SETTING = (*COLUMNS[1:6], "flags", "arch", "image_size", "data", "pool", "layer")
IDENTITY = ("checkpoint", "epoch", "deficit", "teacher", *SETTING)  # of a measurement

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
            yield found[0] | scores


def file_name(row: Row) -> str:
    return row["checkpoint"].replace("\\", "/").rpartition("/")[2]


def with_sensitivity(rows: list[Row]) -> list[Row]:
    """The critical-periods paper's Eq. 1, on `last`: S = the clean twin's accuracy - this one's.

    The twin is the same file of a run that differs only by having no deficit, scored the same way.
    """

    def key(row: Row) -> tuple[str, ...]:
        return (file_name(row), *(str(row.get(column, "")) for column in SETTING))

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
    rows = read_csv(path, COLUMNS, "a table of probe results")
    for line, row in enumerate(rows, start=2):
        for column in ("n", "best", "last"):
            number(row[column], f"{path}, row {line}, {column}")
    return rows


def add(row: Row, path: Path) -> None:
    """Put a row in the file, in place of any earlier row for the same measurement."""
    row = row | {column: f"{row[column]:.2f}" for column in ("best", "last")}
    with locked(path):
        others = [old for old in read(path) if any(old.get(c) != str(row[c]) for c in IDENTITY)]
        write_csv(path, with_sensitivity([*others, row]), COLUMNS)
