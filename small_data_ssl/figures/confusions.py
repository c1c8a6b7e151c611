"""Which class is taken for which, from the `confusions` column of a probe's table."""

import json
import math
from typing import Any

import numpy as np

from small_data_ssl.figures.charts import as_typed, new_figure
from small_data_ssl.figures.points import Results, is_final
from small_data_ssl.plumbing import InputError


def draw_confusions(results: Results) -> Any:
    """A matrix for each task and method, six at most: that of its row with the most images."""
    rows = [row for row in results.rows + results.random if row.get("confusions")]
    rows.sort(key=lambda row: (is_final(row), int(row["train_images"]), int(row["n"])))
    chosen = {(row["task"], row["method"]): row for row in rows}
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
        title = f"{row['method']}: balanced {row['balanced']}%\n{row['task']}, {row['protocol']}"
        as_typed(
            axes.set_title(title, fontsize=9), *axes.get_xticklabels(), *axes.get_yticklabels()
        )
    return figure
