"""Draw a figure from probe tables and run folders, or a picture from a checkpoint.

    python plot.py curves runs/curves/probe.csv --out curves.png
    python plot.py log runs/barlow_n4000_seed43
    python plot.py views runs/barlow_n4000_seed43/final.pt

A line is the mean over seeds, and its band runs from the lowest seed to the highest. Hollow
diamonds and dotted levels are the papers' published values. A table of the same is printed.
"""

import argparse
from pathlib import Path
from typing import Any

from small_data_ssl.figures.charts import *  # `*` keeps the released names, such as plot.new_figure
from small_data_ssl.figures.charts import draw, group, print_table
from small_data_ssl.figures.confusions import draw_confusions
from small_data_ssl.figures.points import FIGURES, Results
from small_data_ssl.figures.verdict import verdict
from small_data_ssl.plumbing import InputError, Parser, atomic, bounded, launch, note

PICTURES = ("views", "reconstructions", "attention", "neighbours", "correlation")


def draw_picture(args: argparse.Namespace) -> Any:
    # Only now: it needs torch, and without that a figure is redrawn in a second.
    from small_data_ssl.figures import pictures

    return pictures.draw(args)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add, names = parser.add_argument, (*FIGURES, "confusions", *PICTURES)
    add("figure", choices=names, metavar="FIGURE", help=", ".join(names))
    add("inputs", nargs="+", type=Path, help="probe tables and run folders, or a checkpoint")
    add("--out", type=Path, help="a .png, .pdf or .svg file (default: runs/FIGURE.png)")
    score = "which epoch of a probe to show (default: best, as published)"
    add("--score", choices=("best", "last"), default="best", help=score)
    add("--no-published", action="store_true", help="leave out the papers' values")
    add("--seed", type=bounded(int, 0, 2**32 - 1), default=0, help="fixes a picture's views")
    add("--script", type=Path, help="the method's script, if it is neither ours nor in this folder")
    add("--data", help="where the checkpoint's images are now, if they have moved")
    add("--cache", help="where decoded images go (default: the run's)")
    args = parser.parse_intermixed_args(argv)
    args.out = args.out or Path("runs", f"{args.figure}.png")
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, which {args.out} does not")
    return args


def main(argv: list[str] | None = None) -> Any:
    args = parse(argv)
    if args.figure in PICTURES:
        figure = draw_picture(args)
    elif args.figure == "confusions":
        figure = draw_confusions(Results(args.inputs, args.score))
    else:
        points = list(FIGURES[args.figure](results := Results(args.inputs, args.score)))
        if not points:
            raise InputError(f"these inputs hold nothing that the figure '{args.figure}' shows")
        panels = group(args.figure, points, not args.no_published)
        if args.figure == "verdict":
            print(verdict(results))
        else:
            print_table(panels)
        figure = draw(panels)
    with atomic(args.out) as partial:
        figure.savefig(partial, format=args.out.suffix[1:].lower(), dpi=110)
    note(f"written to {args.out}")
    return figure


if __name__ == "__main__":
    launch(main)
