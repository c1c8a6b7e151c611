"""The results table, after a user and a spreadsheet have had it."""

import csv
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import drawn, read_csv, save

import plot
import probe
from small_data_ssl import scores, tables
from small_data_ssl.cli import InputError

HEADER = "checkpoint,method,n,seed,task,protocol,best,last,flags,deficit,epoch".split(",")
ROW = "a/final.pt|barlow|24|1|pets|linear|50.5|49.25|--lr 0.1||2".split("|")


def write(*rows, encoding="utf-8", **options):
    with open("p.csv", "w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(rows)
    return Path("p.csv")


def changed(**cells):
    return [cells.get(name, cell) for name, cell in zip(HEADER, ROW, strict=True)]


def measure(data, *flags):
    probe.main(["pixels", *flags, "--data", str(data), "--image-size", "8", "--protocol", "knn"])


def curves(*inputs):
    return drawn(plot.main(["curves", *map(str, inputs)]))


@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16"), (",", "cp1252")]
)
def test_a_spreadsheets_copy_gives_the_clean_tables_rows(delimiter, encoding):
    clean = scores.read(write(HEADER, ROW))
    rows = (
        ["Results, May"],
        [],
        HEADER,
        ["  "],
        changed(best="50,5", last="49,25", n="24.0"),
        [""] * 11,
    )
    assert scores.read(write(*rows, delimiter=delimiter, encoding=encoding)) == clean


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (changed(deficit="01:01:00"), "row 3, deficit"),
        (changed(flags="#NAME?"), "row 3, flags"),
        (changed(best="nan"), "row 3, best"),
        (changed(last="inf"), "row 3, last"),
        (changed(n="1,000"), "row 3, n"),
        (["total", "", "24", "", "", "", "50", "49"], "row 3 has no method"),
        ([*ROW, "my note"], "column 12 has no heading"),
    ],
)
def test_a_cell_that_was_spoilt_is_named_and_the_file_is_left_alone(data, row, cause):
    before = write(HEADER, ROW, row).read_bytes()
    for command in (lambda: measure(data, "--out", "p.csv"), lambda: curves("p.csv")):
        with pytest.raises(InputError, match=cause):
            command()
    assert Path("p.csv").read_bytes() == before


def test_another_table_is_refused_with_its_first_line():
    with pytest.raises(InputError, match=r"It begins 'checkpoint\|method"):
        scores.read(write(HEADER, ROW, delimiter="|"))


def test_a_repeated_row_keeps_the_users_cells_title_and_link(data):
    Path("link.csv").symlink_to("p.csv")
    measure(data, "--out", "link.csv")
    (row,) = read_csv("p.csv")
    before = write(
        ["My title"], [*row, "notes"], [*(row | {"last": 0}).values(), "odd"]
    ).read_bytes()
    measure(data, "--out", "link.csv")
    assert read_csv("p.csv") == [row | {"notes": "odd"}] and Path("link.csv").is_symlink()
    assert [path.read_bytes() for path in Path().glob("link_*.csv")] == [before]


def test_one_file_is_one_row_however_its_path_is_typed(data, finished):
    shutil.copytree(data, "imgs")
    shutil.copytree(finished("barlow"), "run")
    for source in ("imgs", "imgs/", os.path.abspath("imgs")):
        probe.main(["run/final.pt", "./run/final.pt", "--data", source, "--protocol", "knn"])
    probe.main([os.path.abspath("run/final.pt"), "--data", "./imgs", "--protocol", "knn"])
    assert len(read_csv("runs/probe.csv")) == 1
    assert (
        len(plot.Results([Path("runs/probe.csv"), Path("runs/probe.csv").resolve()], "last").rows)
        == 1
    )


def test_two_runs_of_one_seed_are_not_averaged(capsys):
    (panel,) = curves(write(HEADER, ROW, changed(checkpoint="b/final.pt", last="60"))).values()
    assert panel == {"barlow": {24: 49.25}, "barlow (run 2)": {24: 60}}
    assert "b, has the seed of a" in capsys.readouterr().err


def test_text_that_looks_like_a_formula_stays_text_and_comes_back():
    cells = ["=1+1", "--lr 1", "+x", "@a", "1:1", "'=quoted", "'plain", "-1.5e-3", "a=b"]
    tables.write_csv(Path("t.csv"), [{"=x": cell, "y": 1} for cell in cells])
    assert [row["'=x"] for row in read_csv("t.csv")] == [f"'{c}" for c in cells[:6]] + cells[6:]
    assert [row["=x"] for row in tables.read_csv(Path("t.csv"), ["=x"], "a table")] == cells


def test_names_are_drawn_as_typed():
    figure = plot.main(["scores", str(write(HEADER, changed(task="price_$5_$10", method="_$a_$")))])
    assert not figure.axes[0].title.get_parse_math()
    legend = plot.main(["curves", "p.csv"]).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["_$a_$"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_no_utf_8_is_escaped(data):
    folder = shutil.copytree(data, os.fsdecode(b"caf\xe9"))
    for _ in range(2):
        measure(folder)
    assert [row["task"] for row in read_csv("runs/probe.csv")] == [r"caf\xe9"]


def test_a_damaged_run_json_is_named(finished):
    shutil.copytree(finished("barlow"), "run")
    os.truncate("run/run.json", 9)
    with pytest.raises(InputError, match="run.json is damaged"):
        plot.main(["log", "run"])


def test_knn_asks_no_more_neighbours_than_a_class_has():
    for split, count in (("train", 8), ("test", 4)):
        for i in range(2 * count):
            save(f"set/{split}/{i % 2}/{i}.png", 200 * (i % 2) + i + 20 * (split == "test"))
    measure("set")
    assert read_csv("runs/probe.csv")[0]["last"] == "100.00"


@pytest.mark.parametrize("lr", ["inf", "1e38"])
def test_a_classifier_that_diverges_leaves_no_row(data, lr):
    with pytest.raises(InputError, match="classifier diverged|--lr: must be"):
        probe.main(
            ["random", "--arch", "micro", "--image-size", "8", "--data", str(data), "--lr", lr]
        )
    assert not Path("runs/probe.csv").exists()
