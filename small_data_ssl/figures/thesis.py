"""For a thesis: choose and name a figure's series, and write its table as Markdown or LaTeX."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from pathlib import Path
from statistics import stdev

from small_data_ssl.cli import InputError
from small_data_ssl.disk import atomic, digest
from small_data_ssl.figures.charts import Panels, band, in_order, title, without_paths
from small_data_ssl.figures.results import PUBLISHED, Point, Series

Table = tuple[str, list[list[str]]]  # a caption, and rows of which the first is the header
COLON = re.compile(r"(?<!timm)(?!(?<=[0-9]):[0-9]):|$")  # not that of timm:NAME or --deficit 0:50
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "--": "-{}-"}


def find(points: list[Point], name: str) -> Series:
    """By its label, or by words that only its label has."""
    known = dict.fromkeys(p.series._replace(kind="") for p in points if p.series.kind != PUBLISHED)
    found = [series for series in known if series.label == name]
    found = found or [s for s in known if s.method == name.partition(" ")[0]]
    found = [series for series in found if set(name.split()) <= set(series.label.split())]
    if len(found) != 1:
        choices = "; ".join(series.label for series in found or known)
        raise InputError(f"'{name}' must name one series. There are: {choices}")
    return found[0]


def choose(points: list[Point], wanted: tuple[str, ...]) -> list[Point]:
    """Those of each SERIES or SERIES:NAME, in that order, with their untrained twins."""
    chosen = []
    for text in wanted:
        name, title = COLON.split(text, maxsplit=1)
        series = find(points, name)
        own = (p for p in points if p.series[:2] == series[:2] and p.series.kind != PUBLISHED)
        chosen += [p._replace(series=p.series._replace(name=title)) for p in own]
    panels = {point.panel for point in chosen}
    return chosen + [p for p in points if p.series.kind == PUBLISHED and p.panel in panels]


def why_apart(points: list[Point], a: Series, b: Series, paired: bool) -> str:
    """The first thing that keeps two series from being compared, in words; '' if nothing does."""
    reasons: list[tuple[Callable[[Point], object], str]] = [
        (lambda p: p.panel.subject, "they were scored on different tasks ({} against {})"),
        (lambda p: p.panel.protocol, "they were scored by different protocols ({} against {})"),
        (lambda p: p.panel, "they were scored on different test images"),
    ]
    if paired:
        if any(p.x is not None for p in points if p.series == b):  # a level goes with every x
            reasons.append((lambda p: p.x, "they share no place on the x axis ({} against {})"))
        reasons.append((lambda p: p.seed, "they share no seed ({} against {})"))
    first, second = ([p for p in points if p.series == series] for series in (a, b))
    pairs = [*product(first, second)]
    for value, reason in reasons:
        if not (alike := [(p, q) for p, q in pairs if value(p) == value(q)]):
            sides = (
                dict.fromkeys(str(value(p)) for p in side) for side in zip(*pairs, strict=True)
            )
            why = reason.format(*map(", ".join, sides))
            return f"{a.label} and {b.label} cannot be compared: {why}"
        pairs = alike
    return ""


def tables(panels: Panels) -> Iterator[Table]:
    """A caption and the rows of each panel: one for each series and x, with a number in a cell."""
    for panel, curves in panels.items():
        ends = ["lowest", "highest"] if panel.spread == "range" else ["from", "to"]
        rows = [["series", panel.x_label, "mean", "sd", *ends, "seeds"]]
        for series, curve in curves.items():
            for x in (x for x in in_order(curve) if curve[x][0].y is not None):
                ys, (low, mean, high) = [p.y for p in curve[x]], band(curve[x], panel.spread)
                numbers = [mean, stdev(ys), low, high] if len(ys) > 1 else [mean]
                cells = [f"{y:.2f}" if abs(y) >= 0.1 else f"{y:.2g}" for y in numbers]
                place = "" if x is None else x if isinstance(x, str) else f"{x:.10g}"
                count = "" if series.kind == PUBLISHED else str(len(ys))
                rows.append([without_paths(series.label), place, *(cells + [""] * 3)[:4], count])
        interval = "" if panel.spread == "range" else f", with its {panel.spread}"
        yield f"{title(panel, panels)}: {panel.y_label}{interval}".rstrip(": "), rows


def as_markdown(tables: Iterable[Table]) -> Iterator[str]:
    def text(cell: str) -> str:
        return re.sub(r"([\\|*_`<>\[$&~#])", r"\\\1", " ".join(cell.split()))

    for caption, rows in tables:
        header, *body = (f"| {' | '.join(map(text, row))} |" for row in rows)
        caption = re.sub(r"^([0-9]*)([-+.)])", r"\1\\\2", text(caption))  # or it begins a list
        yield from (caption, "", header, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body, "")


def as_latex(tables: Iterable[Table]) -> Iterator[str]:
    def text(cell: str) -> str:
        special = r"--|[\\~^<>|\[&%$#_{}]"
        return re.sub(special, lambda m: LATEX.get(m[0], "\\" + m[0]), " ".join(cell.split()))

    for caption, rows in tables:
        header, *body = (" & ".join(map(text, row)) + r" \\" for row in rows)
        yield from (r"\begin{table}", rf"\caption{{{text(caption)}}}")
        yield rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
        yield from (header, r"\hline", *body, r"\end{tabular}", r"\end{table}", "")


FORMATS = {".md": as_markdown, ".tex": as_latex}
COMMENTS = {".md": "<!-- {} -->", ".tex": "% {}"}


def signed(body: str, suffix: str) -> str:
    """Its first line tells our own table, as we wrote it, from any other file."""
    return COMMENTS[suffix].format(f"plot.py wrote this table: {digest(body)}") + f"\n{body}"


def write(path: Path, tables: Iterable[Table]) -> None:
    old = path.read_text("utf-8", "replace") if path.exists() else ""
    if old and old != signed(old.partition("\n")[2], path.suffix):
        cure = "choose another --table, or delete it"
        raise InputError(f"{path} holds text that plot.py did not write; {cure}")
    with atomic(path) as partial:
        partial.write_text(signed("\n".join(FORMATS[path.suffix](tables)), path.suffix), "utf-8")
