"""Download and decode images ahead of time, such as before going offline.

A source is a name (tiny-imagenet, cifar10, vtab, shapes), a folder, a zip, a table or an .npz.
docs/data.md lists the layouts. The other scripts do the same by themselves when they need to.

    python prepare.py tiny-imagenet vtab
"""

from dataclasses import dataclass
from pathlib import Path

from small_data_ssl.cli import CACHE, flag, launch, parse, positional
from small_data_ssl.data import tasks
from small_data_ssl.images import Reading


@dataclass
class Config:
    sources: tuple[str, ...] = positional("tiny-imagenet, cifar10, vtab, shapes or paths")
    image_size: int = flag(64, "images are resized to this many pixels a side", least=8, most=1024)
    cache: str = flag(CACHE, "where downloads and decoded images go")
    label_column: str | None = flag(None, "which column of a table holds the classes")
    bands: str | None = flag(None, "which bands are red, green and blue, such as 3,2,1")


def main(argv: list[str] | None = None) -> None:
    cfg = parse(Config, argv, __doc__)
    how = Reading(cfg.image_size, Path(cfg.cache), cfg.label_column, cfg.bands)
    for source in cfg.sources:
        for load in tasks(source, how).values():
            load()


if __name__ == "__main__":
    launch(main)
