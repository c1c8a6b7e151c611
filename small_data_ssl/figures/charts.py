"""A figure's points -> panels of curves, printed as a table and drawn."""

import math
import textwrap
import zlib
from collections import defaultdict
from importlib.util import find_spec
from statistics import fmean
from typing import Any

from small_data_ssl.figures.points import MARKS, TWIN, Panel, Point
from small_data_ssl.figures.published import PUBLISHED
from small_data_ssl.plumbing import InputError, printable

Curves = dict[str, dict[Any, list[Any]]]  # series -> x -> each seed's y
PAPER = "published: "
COLOURS = {"barlow": "C0", "moco": "C1", "dino": "C2", "mae": "C3", "ijepa": "C4", "frugal": "C5"}
COLOURS |= {"simclr": "C6", "vicreg": "C8", "dinov2": "C9", "random": "grey", "pixels": "black"}
COLOURS |= {"colour": "goldenrod"}
SPARE_COLOURS = ("navy", "teal", "crimson", "darkgreen", "magenta", "slateblue")
VARIANTS = (("-", "o"), ("-.", "s"), ((0, (1, 1)), "^"), ((0, (8, 2)), "v"), ("-", "x"))


def group(name: str, points: list[Point], published: bool) -> dict[Panel, Curves]:
    panels: dict[Panel, Curves] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for panel, series, x, y in points:
        is_unnamed_mark = y is None and not series.endswith(MARKS)
        panels[panel][series + MARKS[0] if is_unnamed_mark else series][x].append(y)
    methods = {point.series.split()[0] for point in points} | {"random"}
    methods |= {"barlow"} if name == "peaks" else set()  # the yardstick for every method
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


def looks(panels: dict[Panel, Curves]) -> dict[str, tuple[str, int]]:
    """Each series' colour, which is its method's in every figure, and which variant of it it is."""
    colours, found = dict(COLOURS), {}
    variants: dict[str, list[str]] = defaultdict(list)
    for series in (series for curves in panels.values() for series in curves):
        name = series.removeprefix(PAPER)
        for suffix in (*MARKS, TWIN):
            name = name.removesuffix(suffix)
        method = name.split()[0].rstrip(",")
        if method not in colours:  # by its name too, unless that colour is taken in this figure
            free = [c for c in SPARE_COLOURS if c not in colours.values()] or SPARE_COLOURS
            colours[method] = free[zlib.crc32(method.encode()) % len(free)]
        if name not in variants[method]:
            variants[method].append(name)
        found[series] = colours[method], variants[method].index(name)
    return found


def draw_series(
    axes: Any, series: str, curve: dict[Any, list[Any]], colour: str, variant: int = 0
) -> None:
    dashes, marker = VARIANTS[variant % len(VARIANTS)]
    is_published, xs = series.startswith(PAPER), in_order(curve)
    style: dict[str, Any] = {"color": colour, "label": series}
    if series.endswith(MARKS):
        for i, x in enumerate(xs):
            axes.axvline(x, linestyle="--", linewidth=1, **style | ({"label": None} if i else {}))
        return
    low, mean, high = ([f(curve[x]) for x in xs] for f in (min, fmean, max))
    if series.endswith(TWIN):  # one for each curve, so thin, and with no band
        axes.axhline(mean[0], linestyle=(0, (4, 3)), linewidth=0.9, **style)
    elif xs == [None]:
        axes.axhline(mean[0], linestyle=":" if is_published else "--", **style)
        axes.axhspan(low[0], high[0], color=colour, alpha=0.15, linewidth=0)
    elif is_published:
        axes.plot(xs, mean, "D", markerfacecolor="none", markersize=7, **style)
    elif isinstance(xs[0], str):
        axes.plot(xs, mean, marker, **style)
        axes.vlines(xs, low, high, color=colour, alpha=0.3, linewidth=6)
    else:
        style |= {"linestyle": dashes, "marker": marker, "markevery": 1 + len(xs) // 30 * 5}
        axes.plot(xs, mean, markersize=4, **style)
        axes.fill_between(xs, low, high, color=colour, alpha=0.2, linewidth=0)


def as_typed(*texts: Any) -> None:
    """matplotlib would take what stands between two dollar signs for a formula."""
    for text in texts:
        text.set(text=printable(text.get_text()), parse_math=False)


def new_figure(width: float, height: float) -> Any:
    if not find_spec("matplotlib"):
        raise InputError("plot.py needs matplotlib: pip install matplotlib")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def draw(panels: dict[Panel, Curves]) -> Any:
    across = 2 if len(panels) in (4, 8) else min(3, len(panels))
    down = math.ceil(len(panels) / across)
    figure = new_figure(*((7.5, 5.5) if len(panels) == 1 else (4.2 * across, 3.3 * down + 1)))
    look = looks(panels)
    legend: dict[str, Any] = {}
    for i, (panel, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, i, xlabel=panel.x_label, ylabel=panel.y_label)
        as_typed(axes.set_title(textwrap.fill(panel.title.replace("+", " +"), 44), fontsize=10))
        for series, curve in curves.items():
            draw_series(axes, series, curve, *look[series])
        xs = {x for curve in curves.values() for x in curve if x is not None}
        if panel.x_label in ("images", "learning rate") and xs and min(xs) > 0:
            axes.set_xscale("log")
            ticks = sorted(xs)
            axes.set_xticks(
                ticks, [f"{x / 1000:g}k" if x >= 1000 and x % 500 == 0 else f"{x:g}" for x in ticks]
            )
            axes.minorticks_off()
        elif any(isinstance(x, str) for x in xs):
            axes.margins(x=0.15)
            as_typed(*axes.get_xticklabels())
        else:
            axes.locator_params(axis="x", integer=True)
        # An untrained network's trace can be a hundred times the rest, as can one method's loss.
        if panel.y_label == "trace" or (panel.title == "loss" and axes.dataLim.ymin > 0):
            axes.set_yscale("log")
        axes.grid(alpha=0.25)
        legend |= {line.get_label(): line for line in axes.lines if line.get_label() in curves}
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.07 * max(map(len, legend)))))
    place = {"loc": "outside lower center", "ncols": columns, "fontsize": 9}
    texts = figure.legend(legend.values(), ["name"] * len(legend), **place).get_texts()
    for text, name in zip(texts, legend, strict=True):  # only now, or _name would be left out
        text.set(text=name, parse_math=False)
    return figure
