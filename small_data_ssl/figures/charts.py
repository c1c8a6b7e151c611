"""Groups a figure's points into panels of curves, prints them as a table, and draws them."""

import copy
import json
import math
import re
import textwrap
import zlib
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

import numpy as np

from small_data_ssl.cli import InputError, extra, printable
from small_data_ssl.figures import published
from small_data_ssl.figures.results import (
    ANCHOR,
    AT_RIGHT,
    CLOSURE,
    COOLED,
    INITIAL,
    LEVEL,
    PAST,
    PEAK,
    PUBLISHED,
    SELECTED,
    UNTRAINED,
    Panel,
    Point,
    Series,
    is_final,
    margin,
)
from small_data_ssl.tables import Row

Curve = dict[Any, list[Any]]  # x -> each seed's Point
Panels = dict[Panel, dict[Series, Curve]]
BOUND = "lower bound: kNN still rising"
COLOURS = {"barlow": "C0", "moco": "C1", "dino": "C2", "mae": "C3", "ijepa": "C4", "frugal": "C5"}
COLOURS |= {"simclr": "C6", "vicreg": "C8", "dinov2": "C9", "random": "grey", "pixels": "black"}
COLOURS |= {"colour": "goldenrod", "patches": "teal"}
COLOURS |= {"Fisher trace": "black", "effective rank": "black"}
SPARE_COLOURS = ("navy", "deepskyblue", "crimson", "darkgreen", "magenta", "slateblue")
VARIANTS = (("-", "o"), ("-.", "s"), ((0, (1, 1)), "^"), ((0, (8, 2)), "v"), ("-", "x"))


def published_points(figure: str, points: list[Point]) -> list[Point]:
    """For panels with a score of the same images, encoder and protocol as a paper's."""
    arch = "small" if figure == "small" else "tiny"
    alike = {
        (p.panel, p.series.method) for p in points if p.papers_vit == arch or figure == "record"
    }
    curves = []
    for (subject, protocol, method, *flags), curve in published.BESIDE.get(figure, {}).items():
        is_yardstick = method == "random" or figure in ("peaks", "record")  # for every method
        series = Series(method, "".join(f" {flag}" for flag in flags), PUBLISHED)
        for panel in {panel for panel, ours in alike if ours == method or is_yardstick}:
            if (panel.subject, panel.protocol) == (subject, protocol) and panel.x_label != "step":
                curves.append((panel, series, curve))
    for (subject, name), curve in published.APART.get(figure, {}).items():
        labels = {"fisher": ("", "epoch"), "periods": ("epoch", "%")}
        panel = Panel(f"{PUBLISHED}: {subject}", *labels.get(figure, points[0].panel[1:3]))
        curves.append((panel, Series(name, "", PUBLISHED), curve))
    return [Point(p, s, x, y) for p, s, curve in curves for x, y in curve.items()]


def title(panel: Panel, panels: Panels) -> str:
    """Panels that differ only in their test images are numbered."""
    twins = [other for other in panels if other._replace(test=panel.test) == panel]
    which = f"test set {twins.index(panel) + 1}" if len(twins) > 1 else ""
    partial = r"\b(?:mean_)?([a-z]+)_partial_(\d+)_of_(\d+)"  # as in mean_natural_partial_1_of_7
    subject = re.sub(partial, r"\1 (\2 of \3 tasks)", panel.subject)
    return panel.name or ", ".join(filter(None, (subject, panel.protocol, which)))


def group(points: list[Point]) -> Panels:
    panels: Panels = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for point in points:
        panels[point.panel][point.series][point.x].append(point)
    return panels


def in_order(xs: Any) -> list[Any]:
    """Numbers are sorted, and names stay as they came."""
    return list(xs) if any(isinstance(x, str) for x in xs) else sorted(xs, key=lambda x: x or 0)


def is_bound(seeds: list[Point]) -> bool:
    return fmean(point.is_bound for point in seeds) >= 0.5


def print_table(panels: Panels) -> None:
    for panel, curves in panels.items():
        print(f"\n{title(panel, panels)}: {panel.y_label}".rstrip(": "))
        width = max(44, *(len(series.label) for series in curves))
        for series, curve in curves.items():
            for x in in_order(curve):
                (low, mean, high), count = band(curve[x], panel.spread), len(curve[x])
                value = "" if curve[x][0].y is None else f"{mean:.4g}"
                if count > 1 and value:
                    kind = "" if panel.spread == "range" else f"{panel.spread}: "
                    deviation = f"sd {stdev(point.y for point in curve[x]):.2g}"
                    value += f"  ({kind}{low:.4g} to {high:.4g}, {count} runs)  {deviation}"
                value += f"  {BOUND}" if is_bound(curve[x]) else ""
                place = "" if x is None else f"{panel.x_label} {x}".strip().replace("\n", " ")
                print(f"  {series.label:<{width}} {place:<24} {value}".rstrip())


def looks(panels: Panels) -> dict[Series, tuple[str, int]]:
    """Each series' colour, which is its method's in every figure, and which variant of it it is."""
    colours, found = dict(COLOURS), {}
    variants: dict[str, dict[str, int]] = defaultdict(dict)
    for series in (series for curves in panels.values() for series in curves):
        method, details, *_ = series
        if method not in colours:  # by its name too, unless that colour is taken in this figure
            free = [c for c in SPARE_COLOURS if c not in colours.values()] or SPARE_COLOURS
            colours[method] = free[zlib.crc32(method.encode()) % len(free)]
        found[series] = colours[method], variants[method].setdefault(details, len(variants[method]))
    return found


def band(seeds: list[Point], spread: str) -> tuple[float, float, float]:
    """The low end, the mean and the high end."""
    mean = fmean(ys := [point.y or 0 for point in seeds])
    if spread == "range" or len(ys) == 1:
        return min(ys), mean, max(ys)
    half = stdev(ys) / math.sqrt(len(ys)) if spread == "standard error" else margin(ys)
    return mean - half, mean, mean + half


def draw_series(
    axes: Any, spread: str, series: Series, curve: Curve, colour: str, variant: int
) -> None:
    (dashes, marker), xs = VARIANTS[variant % len(VARIANTS)], in_order(curve)
    style: dict[str, Any] = {"color": colour, "label": series.label}
    if series.kind in (CLOSURE, LEVEL, PEAK):
        style |= {"linestyle": "--" if dashes == "-" else dashes, "linewidth": 1}
        for i, x in enumerate(xs):
            axes.axvline(x, **style | ({"label": None} if i else {}))
        return
    low, mean, high = zip(*(band(curve[x], spread) for x in xs), strict=True)
    if series.kind == PAST:
        axes.axvspan(min(xs), max(xs), alpha=0.12, linewidth=0, **style)
    elif series.kind == ANCHOR:  # with its own curve's marker at both ends
        axes.axhline(mean[0], linestyle=":", linewidth=0.9, marker=marker, clip_on=False, **style)
    elif series.kind in (UNTRAINED, INITIAL):  # one for each curve, so thin, and with no band
        axes.axhline(mean[0], linestyle=(0, (4, 3)), linewidth=0.9, **style)
    elif xs == [None]:
        axes.axhline(mean[0], linestyle=":" if series.kind == PUBLISHED else "--", **style)
        axes.axhspan(low[0], high[0], color=colour, alpha=0.15, linewidth=0)
    elif series.kind == PUBLISHED:
        axes.plot(xs, mean, "DsvPX"[variant % 5], markerfacecolor="none", markersize=7, **style)
    elif series.kind in (SELECTED, COOLED):
        marker, size = ("*", 16) if series.kind == SELECTED else ("s", 7)
        axes.plot(xs, mean, marker, markersize=size, markeredgecolor="black", zorder=3, **style)
    elif isinstance(xs[0], str) or spread != "range":
        axes.plot(xs, mean, marker=marker, linestyle="" if spread == "range" else dashes, **style)
        axes.vlines(xs, low, high, color=colour, alpha=0.3, linewidth=6)
    else:
        style |= {"linestyle": dashes, "marker": marker, "markevery": 1 + len(xs) // 30 * 5}
        axes.plot(xs, mean, markersize=4, **style)
        axes.fill_between(xs, low, high, color=colour, alpha=0.2, linewidth=0)
        if bounds := [(x, y) for x, y in zip(xs, mean, strict=True) if is_bound(curve[x])]:
            hollow = {"facecolors": "none", "edgecolors": colour, "label": BOUND}
            axes.scatter(*zip(*bounds, strict=True), s=130, marker="^", **hollow)


def as_typed(*texts: Any) -> None:
    """matplotlib would take what stands between two dollar signs for a formula."""
    for text in texts:
        text.set(text=printable(text.get_text()), parse_math=False)


def without_paths(label: str) -> str:
    """--init runs/first/final.pt becomes --init first, and --init a/mae.pt, --init mae.pt."""
    return re.sub(
        r"(?<=--init )(?:(?! --).)*?([^/\\ ]+?)(?:[/\\]final\.pt)?(?= --|,| \w+=| \(|$)",
        r"\1",
        label,
    )


def new_figure(width: float, height: float) -> Any:
    extra("matplotlib", "plot.py")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def draw(panels: Panels, size: tuple[float, float] | None = None, above: str = "") -> Any:
    across = 2 if len(panels) in (4, 8) else min(3, len(panels))
    down = math.ceil(len(panels) / across)
    usual = (7.5, 5.5) if len(panels) == 1 else (4.2 * across, 3.3 * down + 1)
    figure = new_figure(*size or usual)
    if above:
        as_typed(figure.suptitle(textwrap.fill(above, int(10 * figure.get_figwidth()))))
    look = looks(panels)
    legend: dict[str, Any] = {}
    for i, (panel, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, i, xlabel=panel.x_label)
        heading = panel.name or title(panel, panels).replace("+", " +")
        letters = max(12, int(12 * (figure.get_figwidth() / across - 0.7)))
        as_typed(axes.set_title(textwrap.fill(heading, letters), fontsize=10))
        right = axes.twinx() if any(series.kind == AT_RIGHT for series in curves) else axes
        right.set_ylabel(panel.right_label)
        axes.set_ylabel(panel.y_label + f",\nwith its {panel.spread}" * (panel.spread != "range"))
        for series, curve in curves.items():
            side = right if series.kind == AT_RIGHT else axes
            draw_series(side, panel.spread, series, curve, *look[series])
        xs = in_order({x for curve in curves.values() for x in curve if x is not None})
        if any(isinstance(x, str) for x in xs):
            axes.margins(x=0.15)
            as_typed(*axes.get_xticklabels())
        elif re.match("images|learning rate|--", panel.x_label) and xs and min(xs) > 0:
            axes.set_xscale("log")
            ticks = {x: f"{x / 1000:g}k" if x >= 1000 and x % 500 == 0 else f"{x:g}" for x in xs}
            axes.set_xticks([*ticks], ticks.values(), rotation=45 * (min(xs) < 0.01))
            axes.minorticks_off()
        else:
            axes.locator_params(axis="x", integer=all(x % 1 == 0 for x in xs))
        # An untrained network's trace can be a hundred times the rest, as can one method's loss.
        is_wide = 0 < 20 * axes.dataLim.ymin < axes.dataLim.ymax
        if panel.y_label == "trace" or (panel.subject == "loss" and is_wide):
            axes.set_yscale("log")
        axes.grid(alpha=0.25)
        labels = {BOUND, *(series.label for series in curves)}
        drawn = (*axes.get_children(), *right.get_children())
        legend |= {x.get_label(): x for x in drawn if x.get_label() in labels}
    draw_legend(figure, legend, [*look])
    return figure


def draw_legend(figure: Any, legend: dict[str, Any], drawn: list[Series]) -> None:
    for kind in (UNTRAINED, SELECTED, COOLED, CLOSURE, LEVEL):  # one entry stands for all colours
        if len(alike := {series.label for series in drawn if series.kind == kind}) > 1:
            legend[kind] = copy.copy([legend.pop(label) for label in sorted(alike)][0])
            legend[kind].set_color("grey")
    if BOUND in legend:  # it comes last
        legend[BOUND] = copy.copy(legend.pop(BOUND))
        legend[BOUND].set_edgecolor("grey")
    names = [*map(without_paths, legend)]
    inches = np.array([0.6 + 0.07 * len(name) for name in names])
    counts = range(1, len(names) + 1)
    widths = {count: sum(map(max, np.array_split(inches, count))) for count in counts}
    columns = max((count for count in counts if widths[count] < figure.get_figwidth()), default=1)
    place = {"loc": "outside lower center", "ncols": columns, "fontsize": 9}
    texts = figure.legend(legend.values(), ["name"] * len(names), **place).get_texts()
    for text, name in zip(texts, names, strict=True):  # only now, or _name would be left out
        text.set(text=name, parse_math=False)


def draw_confusions(rows: list[Row]) -> Any:
    """A matrix for each task and method, six at most: that of its row with the most images."""
    rows = [row for row in rows if row.get("confusions")]
    rows.sort(key=lambda row: (is_final(row), int(row["train_images"]), int(row["n"])))
    chosen = {(row["test"], row["method"]): row for row in rows}
    if not (rows := sorted(chosen.values(), key=lambda row: -float(row["last"]))[:6]):
        raise InputError("these inputs hold no confusions; probe a folder of 60 classes or fewer")
    try:
        matrices = [json.loads(row["confusions"]) for row in rows]
    except ValueError as error:
        raise InputError(f"a cell under confusions has been changed: {error}") from error
    across, side = min(2, len(rows)), 3.5 + 0.2 * max(map(len, matrices))
    figure = new_figure(side * across, side * math.ceil(len(rows) / across))
    for i, (row, matrix) in enumerate(zip(rows, matrices, strict=True), start=1):
        counts = np.array(list(matrix.values()))
        shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        axes = figure.add_subplot(math.ceil(len(rows) / across), across, i)
        axes.set(xlabel="taken for (% of the class)", ylabel="true class")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(len(matrix)), list(matrix), rotation=90, fontsize=8)
        axes.set_yticks(range(len(matrix)), list(matrix), fontsize=8)
        for y, x in np.argwhere(shares >= 1):
            colour = "white" if shares[y, x] > 60 else "black"
            axes.text(x, y, f"{shares[y, x]:.0f}", ha="center", va="center", size=7, color=colour)
        heading = f"{row['method']}: balanced {row['balanced']}%\n{row['task']}, {row['protocol']}"
        as_typed(axes.set_title(heading, size=9), *axes.get_xticklabels(), *axes.get_yticklabels())
    return figure


def draw_picture(caption: str, rows: dict[str, Any], names: dict[str, list[str]]) -> Any:
    """A row is images (B, 3, S, S) or maps (B, 1, S, S), in [0, 1], and each may have a name.

    Or the only row is a matrix, from -1 to 1.
    """
    if "matrix" in rows:
        figure = new_figure(5.6, 4.8)
        axes = figure.add_subplot(xlabel="feature of view 2", ylabel="feature of view 1")
        figure.colorbar(axes.imshow(rows["matrix"].numpy(), cmap="RdBu_r", vmin=-1, vmax=1))
    else:
        across = max(map(len, rows.values()))
        figure = new_figure(max(7, across + 1.2), (1.15 if names else 1) * len(rows) + 0.5)
        grid = figure.subplots(len(rows), across, squeeze=False)
        for line, (name, row) in zip(grid, rows.items(), strict=True):
            for i, (axes, image) in enumerate(zip(line, row.numpy(), strict=True)):
                axes.set(xticks=[], yticks=[], frame_on=False)
                axes.imshow(image.transpose(1, 2, 0), "inferno", vmin=0, vmax=1)
                heading = names[name][i][:16] if name in names else ""
                as_typed(axes.set_title(heading, size=7, pad=2))
            line[0].set_ylabel(name.strip(), rotation=0, ha="right", va="center", fontsize=9)
    as_typed(figure.suptitle(caption, fontsize=10))
    return figure
