"""Download and decode images ahead of time, such as before going offline.

A source is a name (tiny-imagenet, cifar10, vtab, shapes), a folder, a zip, a table or an .npz.
docs/data.md lists the layouts. The other scripts do the same by themselves when they need to.

    python prepare.py tiny-imagenet vtab
"""

from pathlib import Path

from small_data_ssl.images.bundles import *  # `*` keeps the released names, such as prepare.Images
from small_data_ssl.images.cache import *
from small_data_ssl.images.decoding import *
from small_data_ssl.images.files import *
from small_data_ssl.images.layouts import *
from small_data_ssl.images.names import *
from small_data_ssl.images.sources import *
from small_data_ssl.images.sources import find_tasks
from small_data_ssl.images.store import *
from small_data_ssl.images.store import Reading
from small_data_ssl.plumbing import Parser, bounded, launch


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", help="tiny-imagenet, cifar10, vtab, shapes or paths")
    add("--image-size", type=bounded(int, 8), default=64, help="the side in pixels (default: 64)")
    add("--cache", type=Path, default="data", help="where the images go (default: data)")
    add("--label-column", help="which column of a table holds the classes")
    add("--bands", help="which bands are red, green and blue, such as 3,2,1; they count from 0")
    args = parser.parse_args(argv)
    how = Reading(args.label_column, args.bands)
    for source in args.sources:
        for load in find_tasks(source, args.image_size, args.cache, how).values():
            load()


if __name__ == "__main__":
    launch(main)
