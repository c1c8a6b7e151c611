"""plot.py checkpoints, and figures with steps on the x axis."""

import re
from pathlib import Path

import pytest
from helpers import ROOT
from test_papers import lines, run, table

from small_data_ssl.cli import InputError
from small_data_ssl.tables import write_csv


def printed(capsys):
    return [re.split("  +", line) for line in capsys.readouterr().out.splitlines()[3:]]


def snapshots(folder, scores, **others):
    """Every 100 steps, all within one epoch."""
    for i, score in enumerate(scores):
        name = f"{folder}/step_{100 * i:06d}.pt"
        yield {"checkpoint": name, "step": 100 * i, "epoch": min(i, 1), "last": score} | others


def test_each_run_has_its_own_selected_best_and_last_snapshot(capsys):
    log = [(1, "stable", {"knn": 5, "effective_rank": 9})]
    runs = run("moved", log), run("b", log, seed=2)
    Path("moved/selected.txt").write_text("step_000200.pt")
    final = {"last": 53.5, "step": 250, "epoch": 1}
    scores = table(*snapshots("a", [30, 56, 55, 51]), final, *snapshots("b", [31, 40], seed=2))
    _, panel = lines("checkpoints", *runs, scores).values()
    first, second = printed(capsys)
    assert first[:4] == ["moved", "t", "55.00 (step 200)", "56.00 (step 100)"]
    assert first[4:] == ["51.00 (step 300)", "53.50 (step 250)", "+4.00", "+1.50", "+5.00"]
    assert second == ["b", "t", "none", *["40.00 (step 100)"] * 2, "not scored", "+0.00"]
    assert panel["barlow"] == {0: 30.5, 100: 48, 200: 55, 300: 51}
    assert panel["barlow, selected"] == {200: 55} and panel["barlow, final.pt"] == {250: 53.5}
    with pytest.raises(InputError, match="needs runs' folders"):
        lines("checkpoints", scores)


def test_a_collapsed_run_is_marked_and_has_no_selection(capsys):
    run("a", [(e, "stable", {"effective_rank": rank}) for e, rank in enumerate([5, 9, 1.2])])
    Path("a/selected.txt").write_text("step_000100.pt")
    (panel,) = lines("checkpoints", "a", table(*snapshots("a", [30, 20]))).values()
    assert printed(capsys)[0][2] == "collapsed" and [*panel] == ["barlow, collapsed"]


def test_sizes_share_an_axis_of_steps_and_a_table_without_steps_keeps_its_epochs():
    for name, n in (("a", 8), ("b", 16), ("old", 32)):
        run(name, [(1, "cosine", {"loss": 1})], n=n)
        steps = [{"step": 100}, {"step": 200}] if name != "old" else [{}]
        write_csv(Path(name, "fisher.csv"), [{"epoch": 1, "trace": n} | step for step in steps])
    scores = table(*snapshots("a", [1, 2, 3]), *snapshots("b", [4, 5, 6], n=16))
    traces, accuracy = lines("fisher", "a", "b", scores).values()
    assert traces == {"barlow n=8": {100: 8, 200: 8}, "barlow n=16": {100: 16, 200: 16}}
    assert accuracy["barlow n=16"] == {0: 4, 100: 5, 200: 6}
    assert lines("fisher", "old", scores)["Fisher trace, batch estimator"] == {
        "barlow n=32": {1: 32}
    }


def test_chapter_8_quotes_the_stored_runs(capsys):
    runs = [ROOT / f"results/h100/{method}_n4000_seed43" for method in ("barlow", "moco", "mae")]
    tables = [folder / name for folder in runs for name in ("probe_cifar.csv", "probe.csv")]
    panels = lines("checkpoints", *map(str, runs + tables), "--protocol", "linear-10k+standardized")
    chapter = (ROOT / "docs/course/8-critical-periods.md").read_text("utf-8")
    assert len(rows := printed(capsys)) == 3 and len(panels) == 2
    assert all(" | ".join(row[2:6]) in chapter for row in rows)
