"""What a thesis needs of a figure: its series, size, fonts and table, differences and sweeps."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, drawn
from test_papers import lines, run, table

import plot
from small_data_ssl.cli import InputError

SCORES = {"moco": (50, 54, 58), "mae": (49, 52, 57.5), "dino": (1, 2, 3)}


@pytest.fixture
def scores():
    each = ((method, seed, y) for method, ys in SCORES.items() for seed, y in enumerate(ys))
    return table(
        *({"method": m, "seed": s, "last": y, "checkpoint": f"{m}{s}/final.pt"} for m, s, y in each)
    )


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_series_are_chosen_and_named_in_a_pdf_of_the_given_size(scores):
    flags = ["--series", "mae:Our MAE", "moco", "--size", "3.25", "2.5", "--out", "a.pdf"]
    assert legend(plot.main(["curves", scores, *flags])) == ["Our MAE", "moco"]
    pdf = Path("a.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"[ 0 0 234 180 ]" in pdf
    with pytest.raises(InputError, match="'byol' must name one series.*moco; mae; dino"):
        plot.main(["curves", scores, "--series", "byol"])


def test_no_legend_holds_a_path():
    rows = [{"flags": f"--init /home/me/my runs/{name}/final.pt"} for name in ("one", "two")]
    rows += [{"checkpoint": f"/home/me/{name}/final.pt"} for name in ("a", "b")]
    names = legend(plot.main(["curves", table(*(row | {"last": 1} for row in rows))]))
    assert names == ["barlow --init one", "barlow --init two", "barlow", "barlow (run 2)"]


def test_a_difference_is_paired_by_seed_and_has_students_interval(scores):
    stats = pytest.importorskip("scipy.stats")
    (panel,) = lines(
        "curves", scores, "--difference", "moco:A", "mae:B", "--table", "t.md"
    ).values()
    assert panel == {"A minus B": {8: pytest.approx(3.5 / 3)}}
    *_, low, high, seeds = re.findall(r"[-0-9.]+", Path("t.md").read_text().splitlines()[-1])
    theirs = stats.ttest_rel(SCORES["moco"], SCORES["mae"]).confidence_interval()
    assert (float(low), float(high), seeds) == (*(pytest.approx(x, abs=0.06) for x in theirs), "3")


def test_the_table_as_markdown_and_latex_keeps_text_as_text(scores):
    for name in ("t.md", "t.tex"):
        plot.main(["curves", scores, "--series", "moco:50% of a_b | c", "--table", name])
    assert (
        r"| 50% of a\_b \| c | 8 | 54.00 | 4.00 | 50.00 | 58.00 | 3 |" in Path("t.md").read_text()
    )
    row = r"50\% of a\_b $|$ c & 8 & 54.00 & 4.00 & 50.00 & 58.00 & 3 \\"
    assert row in Path("t.tex").read_text()


def test_a_sweep_of_two_flags_knows_their_defaults():
    flags = "", "--lr 0.01", "--batch-size 50", "--batch-size 50 --lr 0.01"
    scores = table(*({"flags": f, "last": i} for i, f in enumerate(flags)))
    (panel,) = lines("sweep", scores, "--by", "lr", "batch-size").values()
    assert panel == {
        "barlow --batch-size 250": {5e-4: 0, 0.01: 1},
        "barlow --batch-size 50": {5e-4: 2, 0.01: 3},
    }
    with pytest.raises(InputError, match="barlow.py has no --momentum"):
        lines("sweep", scores, "--by", "momentum")


def test_a_sweep_of_runs_has_their_last_knn():
    runs = [run(f"r{k}", [(1, "cosine", {"knn": k})], f"--lr {k}") for k in (2, 3)]
    assert lines("sweep", *runs, "--by", "lr") == {"last kNN": {"barlow": {2: 2, 3: 3}}}


@pytest.mark.parametrize(
    "path", ["barlow", "barlow/log_seed43.csv", "ijepa/n1000.csv", "dino/tiny.csv"]
)
def test_the_shipped_logs_are_drawn(path):
    (knn,) = drawn(plot.main(["log", str(ROOT / "results" / path)]))["knn"].values()
    assert 1 < knn[0] < 3 and len(knn) > 1


def test_the_help_says_what_each_figure_shows(capsys):
    with pytest.raises(SystemExit):
        plot.main(["--help"])
    said = capsys.readouterr().out
    assert all(re.search(rf"^  {name} +\w+\W+\w+", said, re.M) for name in plot.SHOWS)
