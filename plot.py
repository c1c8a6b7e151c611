"""Draw a figure from probe tables and run folders, or a picture from a checkpoint.

    python plot.py curves runs/curves/probe.csv --out curves.png
    python plot.py log runs/barlow_n4000_seed43
    python plot.py views runs/barlow_n4000_seed43/final.pt

A line is the mean over seeds, and its band runs from the lowest seed to the highest. Hollow
diamonds and dotted levels are the papers' published values. A table of the same is printed.
"""

import argparse
import textwrap
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from figures import FIGURES, Panel, Point, Results
from plumbing import InputError, Parser, atomic, bounded, launch, note
from published import PUBLISHED

PICTURES = ("views", "reconstructions", "attention", "neighbours", "correlation")
Curves = dict[str, dict[Any, list[Any]]]  # series -> x -> each seed's y
PAPER = "published: "


def group(name: str, points: list[Point], published: bool) -> dict[Panel, Curves]:
    panels: dict[Panel, Curves] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for panel, series, x, y in points:
        panels[panel][series + ", closure" * (y is None)][x].append(y)
    methods = {point.series.split()[0] for point in points} | {"random"}
    ours = {panel.title: panel for panel in panels}
    for (title, series), curve in PUBLISHED.get(name, {}).items() if published else ():
        if title.startswith(PAPER) or (title in ours and series.split()[0] in methods):
            labels = ("", "epoch") if name == "fisher" else points[0].panel[1:]
            panel = ours.get(title, Panel(title, *labels))
            panels[panel][PAPER + series] |= {x: [y] for x, y in curve.items()}
    return panels


def in_order(xs: Any) -> list[Any]:
    """Numbers are sorted, and names stay as they came."""
    return list(xs) if any(isinstance(x, str) for x in xs) else sorted(xs, key=lambda x: x or 0)


def print_table(panels: dict[Panel, Curves]) -> None:
    for panel, curves in panels.items():
        print(f"\n{panel.title}: {panel.y_label}".rstrip(": "))
        for series, curve in curves.items():
            for x in in_order(curve):
                ys = curve[x]
                value = "" if ys[0] is None else f"{fmean(ys):.4g}"
                if len(ys) > 1:
                    spread = f"{min(ys):.4g} to {max(ys):.4g}, " if value else ""
                    value += f"  ({spread}{len(ys)} runs)"
                place = "" if x is None else f"{panel.x_label} {x}".strip().replace("\n", " ")
                print(f"  {series:<44} {place:<24} {value}".rstrip())


def draw_series(axes: Any, series: str, curve: dict[Any, list[Any]], colour: str) -> None:
    is_published, xs = series.startswith(PAPER), in_order(curve)
    style: dict[str, Any] = {"color": colour, "label": series}
    if series.endswith(", closure"):
        for i, x in enumerate(xs):
            axes.axvline(x, linestyle="--", linewidth=1, **style | ({"label": None} if i else {}))
        return
    low, mean, high = ([f(curve[x]) for x in xs] for f in (min, fmean, max))
    if xs == [None]:
        axes.axhline(mean[0], linestyle=":" if is_published else "--", **style)
        axes.axhspan(low[0], high[0], color=colour, alpha=0.15, linewidth=0)
    elif is_published:
        axes.plot(xs, mean, "D", markerfacecolor="none", markersize=7, **style)
    elif isinstance(xs[0], str):
        axes.plot(xs, mean, "o", **style)
        axes.vlines(xs, low, high, color=colour, alpha=0.3, linewidth=6)
    else:
        axes.plot(xs, mean, marker="o" if len(xs) < 30 else None, markersize=4, **style)
        axes.fill_between(xs, low, high, color=colour, alpha=0.2, linewidth=0)


def new_figure(width: float, height: float) -> Any:
    if not find_spec("matplotlib"):
        raise InputError("plot.py needs matplotlib: pip install matplotlib")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def draw(panels: dict[Panel, Curves]) -> Any:
    across = 2 if len(panels) == 4 else min(3, len(panels))
    down = -(-len(panels) // across)
    figure = new_figure(max(6, 4.2 * across), 3.3 * down + 0.8)
    colours = {"random": "grey"}
    legend: dict[str, Any] = {}
    for i, (panel, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, i, xlabel=panel.x_label, ylabel=panel.y_label)
        axes.set_title(textwrap.fill(panel.title.replace("+", " +"), 44), fontsize=10)
        for series, curve in curves.items():
            name = series.removeprefix(PAPER).removesuffix(", closure")
            draw_series(axes, series, curve, colours.setdefault(name, f"C{len(colours) - 1}"))
        xs = {x for curve in curves.values() for x in curve if x is not None}
        if panel.x_label in ("images", "learning rate") and xs and min(xs) > 0:
            axes.set_xscale("log")
            ticks = sorted(xs)
            axes.set_xticks(ticks, [f"{x / 1000:g}k" if x >= 1000 else f"{x:g}" for x in ticks])
            axes.minorticks_off()
        elif any(isinstance(x, str) for x in xs):
            axes.margins(x=0.15)
        else:
            axes.locator_params(axis="x", integer=True)
        # An untrained network's trace can be a hundred times the rest, as can one method's loss.
        if panel.y_label == "trace" or (panel.title == "loss" and axes.dataLim.ymin > 0):
            axes.set_yscale("log")
        axes.grid(alpha=0.25)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.07 * max(map(len, legend)))))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns, fontsize=9)
    return figure


def draw_picture(args: argparse.Namespace) -> Any:
    import torch  # only now, so that a figure is redrawn in a second

    import checkpoints
    import common
    import methods
    import pictures

    if len(args.inputs) > 1:
        raise InputError(f"{args.figure} takes one checkpoint")
    saved = checkpoints.load(args.inputs[0])
    model, cfg = methods.rebuild(saved, args.script)
    images = methods.training_images(saved, cfg, args.data, args.cache)
    subject = pictures.Subject(saved["method"], model, common.load_encoder(saved), images)
    torch.manual_seed(args.seed)
    with torch.no_grad():
        caption, rows = pictures.PICTURES[args.figure](subject)
    if "matrix" in rows:
        figure = new_figure(5.6, 4.8)
        axes = figure.add_subplot(xlabel="feature of view 2", ylabel="feature of view 1")
        figure.colorbar(axes.imshow(rows["matrix"].numpy(), cmap="RdBu_r", vmin=-1, vmax=1))
    else:
        figure = new_figure(8.5, 0.95 * len(rows) + 0.5)
        for i, (name, row) in enumerate(rows.items(), start=1):
            axes = figure.add_subplot(len(rows), 1, i, xticks=[], yticks=[], frame_on=False)
            strip = torch.nn.functional.pad(row, (0, row.shape[-1] // 16), value=1)
            axes.imshow(strip.permute(2, 0, 3, 1).flatten(1, 2).numpy(), interpolation="nearest")
            axes.set_ylabel(name.strip(), rotation=0, ha="right", va="center", fontsize=9)
    figure.suptitle(caption, fontsize=10)
    return figure


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, names = parser.add_argument, (*FIGURES, *PICTURES)
    add("figure", choices=names, metavar="FIGURE", help=", ".join(names))
    add("inputs", nargs="+", type=Path, help="probe tables and run folders, or a checkpoint")
    add("--out", type=Path, help="a .png, .pdf or .svg file (default: runs/FIGURE.png)")
    add("--score", choices=("best", "last"), default="best", help="default: best, as published")
    add("--no-published", action="store_true", help="leave out the papers' values")
    add("--seed", type=bounded(int, 0, 2**32 - 1), default=0, help="of a picture's views")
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
    else:
        points = list(FIGURES[args.figure](Results(args.inputs, args.score)))
        if not points:
            raise InputError(f"these inputs hold nothing that the figure '{args.figure}' shows")
        print_table(panels := group(args.figure, points, not args.no_published))
        figure = draw(panels)
    with atomic(args.out) as partial:
        figure.savefig(partial, format=args.out.suffix[1:].lower(), dpi=110)
    note(f"written to {args.out}")
    return figure


if __name__ == "__main__":
    launch(main)
