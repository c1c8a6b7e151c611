"""prepare.py's check and table, the verdict on a broken set, and what is never read as data."""

import csv
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import load, read_csv, save, train, write_vtab
from test_holdout import look, write

import plot
import prepare
import probe
from experiments import runner
from small_data_ssl.cli import InputError
from small_data_ssl.own import check, holdout

ONE_STEP = "--steps 1 --schedule cosine --eval-every 0"


def run(line):
    prepare.main([*line.split(), "--image-size", "8", "--cache", "cache"])


def edit(path, change):
    """As a spreadsheet saves it: in another order, with a title, capitals and semicolons."""
    rows = [row | change(row) for row in reversed(read_csv(path))]
    with open(path, "w", newline="", encoding="utf-16") as file:
        lines = [["My images"], [], [*map(str.upper, rows[0])], *(row.values() for row in rows), []]
        csv.writer(file, delimiter=";").writerows(lines)


@pytest.fixture
def broken():
    """15 test images are copies. The other 20 lack a class, and come from another camera."""

    def tinted(i, channel):
        return (look(i) // 2 + 120 * np.eye(3)[channel]).astype("u1")

    for c, name in enumerate(("red", "green", "blue")):
        for i in range(20):
            save(f"set/train/{name}/{i}.png", pixels := tinted(100 * c + i, c))
            if i < 5:
                save(f"set/test/{name}/again_{i}.png", pixels)
        for i in range((16, 4, 0)[c]):
            save(f"set/test/{name}/{i}.png", tinted(1000 + 100 * c + i, c - 1))
    shutil.copy("set/train/red/19.png", "set/train/green/twice.png")


def test_the_check_counts_and_its_table_lists_every_leak(broken, capsys):
    run("set --table t.csv")
    splits, said = load("set"), capsys.readouterr().out
    found = check.findings(splits, *holdout.for_probe(splits, "set"))
    assert [*found.values()] == [15, 1, '["blue"]', "80.00", 20]
    assert all(sentence in said for sentence in check.sentences(found)) and "80.0%" in said
    notes = {row["file"]: row["note"] for row in read_csv("t.csv")}
    leaks = {name for name, note in notes.items() if note.startswith("leak")}
    assert leaks == {path.as_posix() for path in Path("set").rglob("again_*")}
    assert "train/red/19.png" in notes["set/train/green/twice.png"]


def test_the_verdict_opens_with_the_check_and_recommends_nothing(broken, capsys):
    probe.main("colour pixels --data set --image-size 8 --shots 10 --draws 2 --out t.csv".split())
    assert all(
        float(row["cross_validated"]) > 90 > 10 > float(row["last"]) for row in read_csv("t.csv")
    )
    capsys.readouterr()
    plot.main(["verdict", "t.csv"])
    leaks, _, lacking, constant, *rest = capsys.readouterr().out.splitlines()
    assert "15 of the 35" in leaks and "blue" in lacking and "80.0%" in constant
    assert not any(line.startswith("Use") for line in rest)
    prepare.main(shlex.split(rest[-1])[2:])


def test_cross_validation_keeps_a_patient_on_one_side():
    lines = ["file,label,patient"]
    for p in range(40):
        for i in range(5):
            save(f"set/{p}_{i}.png", look(p) // 2 + look(100 + 5 * p + i) // 4)
            lines.append(f"{p}_{i}.png,{p % 2},{p}")
    Path("set/t.csv").write_text("\n".join(lines))
    for groups in ("patient", "none"):
        probe.main(f"pixels --data set --shots 60 --draws 1 --group-column {groups}".split())
    grouped, leaking = (float(row["cross_validated"]) for row in read_csv("runs/probe.csv"))
    assert grouped < 70 < leaking


def test_labels_in_file_names_get_a_table_to_fill_in_which_is_never_replaced():
    write(60, "set/{c}_{i}.png")
    with pytest.raises(InputError) as refusal:
        probe.main("colour --data set".split())
    command = shlex.split(str(refusal.value).split("`")[1])[2:]
    for _ in range(2):
        prepare.main(command)
    edit(path := command[-1], lambda row: {"label": Path(row["file"]).name[0]})
    assert load(path)["train"].labels.bincount().tolist() == [30, 30]
    before = Path(path).read_bytes()
    with pytest.raises(InputError, match="--table"):
        prepare.main(command)
    assert Path(path).read_bytes() == before


def test_a_corrected_table_overrules_the_folders_but_only_as_the_source(broken):
    run("set --table set/t.csv")
    edit("set/t.csv", lambda row: {"split": "TRAIN", "left_out": "leak" * ("leak" in row["note"])})
    assert {split: len(x) for split, x in load("set/t.csv").items()} == {"train": 81}
    assert {split: len(x) for split, x in load("set").items()} == {"train": 61, "test": 35}


def test_a_draft_that_was_corrected_stays_and_table_takes_its_place():
    write(4, "set/train/{i}.png")
    write(4, "set/test_tube/{i}.png", first=4)
    for _ in range(2):
        with pytest.raises(InputError) as refusal:
            run("set")
        draft = Path(str(refusal.value).rpartition("--data ")[2])
        draft.write_text(draft.read_text() + "mine")
    assert draft.read_text().endswith("minemine")
    with pytest.raises(InputError, match="--data t.csv"):
        run("set --table t.csv")
    assert load("t.csv")["train"].classes == ["test_tube", "train"]


@pytest.mark.parametrize("form", ["zip", "npz", "vtab"])
def test_a_set_of_any_form_reads_back_from_its_table(form):
    write(12)
    Path("set/a/damaged.png").touch()
    np.savez("set.npz", train_images=[*map(look, range(12))], train_labels=np.arange(12) % 3)
    source = "set.npz" if form == "npz" else shutil.make_archive("set", "zip", "set")
    source = write_vtab(Path("bundle"), ["mine"]) if form == "vtab" else source
    run(f"{source} --table out/t.csv")
    first, again = load(source), load("out/t.csv")
    first.pop("trainval", None)
    assert {s: x.identity() for s, x in first.items()} == {
        s: x.identity() for s, x in again.items()
    }


def test_a_sweep_notices_a_new_image_behind_a_table_that_lies_elsewhere():
    write(4)
    run("set --table out/t.csv")
    before = runner.stamp.__wrapped__("out/t.csv")
    save("set/a/0.png", 7)
    assert runner.stamp.__wrapped__("out/t.csv") != before


def test_the_summary_gives_both_sizes_and_names_the_flag_if_detail_is_lost(capsys):
    save("set/a.png", np.zeros((48, 64), "u1"))
    for size in (8, 32):
        load("set", size)
        said = capsys.readouterr().err
        assert "64 x 48" in said and f"{size} x {size}" in said
        assert ("--image-size" in said) == (size == 8)


def test_runs_and_figures_are_never_data_even_without_a_lock(monkeypatch, tmp_path):
    write(30)
    monkeypatch.chdir("set")
    before, run_folder = load(".")["train"].identity(), train(Path("."), "mine", ONE_STEP)
    save("mine/picture.png")
    (run_folder / ".last.pt.lock").unlink(missing_ok=True)
    for out in ([], ["--out", "a/log.png"]):
        plot.main(["log", "mine", *out])
    assert Path("runs/log.png").exists() and load(".")["train"].identity() == before


def test_a_class_folder_is_refused_as_out_and_a_stale_lock_hides_nothing():
    write(30)
    before = sorted(Path("set").rglob("*"))
    with pytest.raises(InputError, match="--out"):
        train(Path("set"), "set/a", ONE_STEP)
    assert sorted(Path("set").rglob("*")) == before
    Path("set/a/.last.pt.lock").touch()
    assert load("set")["train"].classes == ["a", "b"]
