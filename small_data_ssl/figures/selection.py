"""The critical-periods paper's question, as one table: does the selected snapshot transfer best?"""

from collections import defaultdict
from collections.abc import Iterator

from small_data_ssl import scores
from small_data_ssl.cli import InputError
from small_data_ssl.figures.results import (
    Results,
    is_collapsed,
    is_final,
    is_snapshot,
    selected_name,
)
from small_data_ssl.tables import Row

GAINS = ("selected", "last"), ("selected", "final.pt"), ("best", "last")
HEADER = ["run", "task", "selected", "best", "last", "final.pt", *map(" - ".join, GAINS)]


def cells(results: Results, run: Row, rows: list[Row]) -> Iterator[str]:
    """For one run's scores on one task."""
    snapshots, name = [row for row in rows if is_snapshot(row)], selected_name(run)
    chosen = {
        "selected": next((row for row in rows if scores.file_name(row) == name), None),
        "best": max(snapshots, key=lambda row: float(row[results.score])),
        "last": max(snapshots, key=lambda row: int(row[results.clock(row)])),
        "final.pt": next(filter(is_final, rows), None),
    }
    points = {column: float(row[results.score]) for column, row in chosen.items() if row}
    for column, row in chosen.items():
        if row:
            clock = results.clock(row)
            yield f"{points[column]:.2f} ({clock} {row[clock]})"
        elif column == "selected" and not name:
            yield "collapsed" if is_collapsed(run) else "none"
        else:
            yield "not scored"
    for a, b in GAINS:
        yield f"{points[a] - points[b]:+.2f}" if a in points and b in points else ""


def table(results: Results) -> tuple[str, list[list[str]]]:
    """A caption, and a row for each run and task."""
    lines, protocols = [], defaultdict(set)
    for run in results.runs:
        groups = defaultdict(list)
        for row in results.scores_of(run):
            groups[row["task"], row["protocol"], row["test"]].append(row)
        for (task, protocol, _), rows in groups.items():
            if any(map(is_snapshot, rows)):
                protocols[task].add(protocol)
                lines.append((run, task, protocol, rows))
        if not lines or lines[-1][0] is not run:
            results.remarks.add(f"no table has a score of a snapshot of {run['folder']}")
    if not lines:
        raise InputError("checkpoints needs runs' folders, and the probe tables of their snapshots")
    body, names = [], [run["folder"].resolve().name for run in results.runs]
    for run, task, protocol, rows in lines:
        task += f", {protocol}" if len(protocols[task]) > 1 else ""
        name = run["folder"].resolve().name if len({*names}) == len(names) else str(run["folder"])
        body.append([name, task, *cells(results, run, rows)])
    caption = f"Accuracy (%) at the probe's {results.score} epoch, and gains in points."
    return f"{caption} The best is chosen by these scores, which flatters it.", [HEADER, *body]


def as_text(caption: str, rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([caption, "", *lines])
