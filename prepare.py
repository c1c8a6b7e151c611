"""Check a set of your own images, or download a named set before going offline.

A source is a name (tiny-imagenet, cifar10, vtab, shapes), a folder, a zip, a table or an .npz.
The check finds copies, leaks and missing classes. docs/data.md lists the layouts.

    python prepare.py my_images --table labels.csv
    python prepare.py tiny-imagenet vtab
"""

from dataclasses import dataclass
from pathlib import Path

from small_data_ssl import data
from small_data_ssl.cli import CACHE, InputError, flag, launch, note, parse, positional, printable
from small_data_ssl.images import Reading
from small_data_ssl.own import cache, check, outputs, sources
from small_data_ssl.tables import write_csv


@dataclass
class Config:
    sources: tuple[str, ...] = positional("tiny-imagenet, cifar10, vtab, shapes or paths")
    image_size: int = flag(64, "images are resized to this many pixels a side", least=8, most=1024)
    cache: str = flag(CACHE, "where downloads and decoded images go")
    label_column: str | None = flag(None, "which column of a table holds the classes")
    bands: str | None = flag(None, "which bands are red, green and blue, such as 3,2,1")
    group_column: str | None = flag(None, "a column whose groups, such as patients, stay whole")
    table: Path | None = flag(None, "write what was read to this .csv file, which --data accepts")

    def __post_init__(self) -> None:
        if self.table and (len(self.sources) > 1 or self.sources[0] in data.NAMED):
            raise InputError("--table takes one set, which must be given by its path")
        if self.table and self.table.suffix.lower() != ".csv":
            raise InputError(f"--table writes a .csv file, which {self.table} is not")


def check_set(source: str, how: Reading, table: Path | None) -> None:
    tasks = sources.layouts(source, how)
    if table and len(tasks) > 1:
        raise InputError(f"{source} holds {len(tasks)} tasks; for --table, give the folder of one")
    for read in tasks.values():
        splits = cache.load(layout := sources.settled(read(), how, table), how)
        print(printable("\n".join(check.report(splits, source))))
        if table:
            notes, rows = check.notes(splits), layout.rows(table)
            for name, row in rows.items():
                row["left_out"] = row["left_out"] or ("" if name in notes else "unreadable")
                row["note"] = notes.get(name, "")
            write_csv(table, [*rows.values()])
            outputs.sign(table)
            note(f"written to {table}")


def main(argv: list[str] | None = None) -> None:
    cfg = parse(Config, argv, __doc__)
    how = Reading(cfg.image_size, Path(cfg.cache), cfg.label_column, cfg.bands, cfg.group_column)
    if cfg.table:
        outputs.require_replaceable(cfg.table, "--table")
    for source in cfg.sources:
        if source in data.NAMED:
            for load in data.tasks(source, how).values():
                load()
        else:
            check_set(source, how, cfg.table)


if __name__ == "__main__":
    launch(main)
