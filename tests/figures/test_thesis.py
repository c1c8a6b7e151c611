"""What a thesis needs of a figure: its series, size, fonts and table, differences and sweeps."""

import html
import re
from pathlib import Path

import pytest
from helpers import ROOT, drawn, read_csv, save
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


def test_markdown_shows_every_name_as_it_was_typed(scores):
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark")
    name, title = r"&amp; ~~x~~ *y* <b> [a](b) `c` \ d|e", "1. # Scores"
    plot.main(["curves", scores, "--series", f"moco:{name}", "--title", title, "--table", "t.md"])
    page = markdown.enable(["table", "strikethrough"]).render(Path("t.md").read_text())
    assert f"<td>{html.escape(name)}</td>" in page and f"<p>{title}: " in page


@pytest.mark.parametrize("name", ["t.md", "t.tex"])
def test_a_table_replaces_only_our_own_unchanged_table(scores, name):
    for series in ("moco", "mae"):
        plot.main(["curves", scores, "--series", series, "--table", name])
    assert "moco" not in (ours := Path(name).read_text())
    for text in ("My chapter", f"{ours}\nMy own paragraph"):
        Path(name).write_text(text)
        with pytest.raises(InputError, match="another --table"):
            plot.main(["curves", scores, "--table", name])
        assert Path(name).read_text() == text


@pytest.mark.parametrize("name", ["a.png", "a.pdf", "a.svg"])
def test_a_figure_replaces_only_a_figure(scores, name):
    for _ in range(2):
        plot.main(["curves", scores, "--out", name])
    Path(name).write_text("<svg/>") if name == "a.svg" else save(name)
    before = Path(name).read_bytes()
    with pytest.raises(InputError, match="another --out"):
        plot.main(["curves", scores, "--out", name])
    assert Path(name).read_bytes() == before


def test_one_task_gets_one_panel_under_a_title_that_fits():
    command = ["curves", str(ROOT / "results/laptop/probe.csv"), "--size", "3.5", "4"]
    title = "Linear probe accuracy on EuroSAT, for $5 and six small encoders"
    figure = plot.main([*command, "--task", "eurosat", "--title", title, "--series", "mae"])
    ((shown, panel),) = drawn(figure).items()
    rows = read_csv(ROOT / "results/laptop/probe.csv")
    ys = [r["last"] for r in rows if (r["task"], r["method"], r["n"]) == ("eurosat", "mae", "250")]
    assert shown == title and panel["mae"][250] == pytest.approx(sum(map(float, ys)) / 3)
    figure.draw_without_rendering()
    for text in (figure.axes[0].title, figure.legends[0]):
        assert 0 <= text.get_window_extent().x0 < text.get_window_extent().x1 <= figure.bbox.x1
    with pytest.raises(InputError, match="--task mnist. There are: cifar10"):
        plot.main([*command, "--task", "mnist"])


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"task": "u"}, r"different tasks \(t against u\)"),
        ({"protocol": "knn"}, r"different protocols \(linear against knn\)"),
        ({"test": "x1"}, "different test images"),
        ({"n": 16}, r"no place on the x axis \(8 against 16\)"),
        ({"seed": 2}, r"no seed \(1 against 2\)"),
    ],
)
def test_it_says_why_two_series_cannot_be_compared(change, why, capsys):
    scores = table({"last": 1}, {"last": 2, "method": "mae"} | change)
    with pytest.raises(InputError, match=why):
        lines("curves", scores, "--difference", "barlow", "mae")
    panels = lines("curves", scores, "--series", "barlow", "mae")
    assert bool(re.search(why, capsys.readouterr().err)) == (len(panels) == 2)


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


@pytest.mark.parametrize("path", ["barlow", "barlow/log_seed43.csv", "ijepa/n1000.csv"])
def test_the_shipped_logs_are_drawn(path):
    (knn,) = drawn(plot.main(["log", str(ROOT / "results" / path)]))["knn"].values()
    assert 1 < knn[0] < 3 and len(knn) > 1


def test_the_help_says_what_each_figure_shows(capsys):
    with pytest.raises(SystemExit):
        plot.main(["--help"])
    said = capsys.readouterr().out
    assert all(re.search(rf"^  {name} +\w+\W+\w+", said, re.M) for name in plot.SHOWS)
