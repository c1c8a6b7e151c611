"""After an edit, a kill, an extension or a restart: a fresh run's result, or advice that works."""

import csv
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    contents,
    read_csv,
    run_script,
    steer,
    stop_at,
    toy_flags,
    train,
)

import fisher
import probe
from small_data_ssl import checkpoints, checksum, data as datasets
from small_data_ssl.cli import InputError

BARLOW = (ROOT / "barlow.py").read_text("utf-8")
SMALL = "--image-size 8 --epochs 2 --min-cooldown-steps 2"
LOSS = "return invariance + redundancy_weight * redundancy"
HARMLESS = [
    ("# the features", "# other words"),
    ("make two views agree", "another opening"),
    ("D, the width of the projector's layers", "another help"),
    ("z_a: Tensor, z_b: Tensor) -> Tensor", "z_a, z_b)"),
]


def mine(data, flags="", out="run", text=BARLOW):
    Path("mine.py").write_text(text, "utf-8")
    run_script("mine.py", toy_flags("barlow", data, out, f"{SMALL} {flags}"))
    return Path(out)


def final(run):
    return torch.load(run / "final.pt")["model"]


@pytest.mark.parametrize(
    ("before", "after", "is_code"),
    [
        ("x = flag(1, 'a help', least=0)", "x = flag(1, help='other ' 'words', least=0)", False),
        ("x = flag(1, 'a help')", "x = flag(2, 'a help')", True),
        ("raise InputError(f'{x} is bad')", "raise InputError('bad')", False),
        ("run.warn('a b')", "run.warn(f'c {d}')", False),
        ("note(draw(1))", "note(draw(2))", True),
        ("y = einsum('a b -> a', x)", "y = einsum('a b -> b', x)", True),
    ],
)
def test_what_counts_as_code(before, after, is_code):
    for name, text in (("a.py", before), ("b.py", after)):
        Path(name).write_text(text)
    assert (checksum.code_of(Path("a.py")) != checksum.code_of(Path("b.py"))) == is_code


def test_a_file_that_the_script_imports_is_its_code_too():
    Path("a.py").write_text("from my_views import crop")
    codes = set()
    for size in (1, 2):
        Path("my_views.py").write_text(f"crop = {size}")
        codes.add(checksum.code_of(Path("a.py")))
    assert len(codes) == 2


@pytest.mark.slow
def test_an_edit_of_the_shared_views_is_never_already_finished(data):
    others = shutil.ignore_patterns(".*", "__pycache__", "runs", "data", "results", "tests", "docs")
    copy = shutil.copytree(ROOT, Path("copy").resolve(), ignore=others)

    def after(file, old, new):
        assert old in (text := (copy / file).read_text("utf-8"))
        (copy / file).write_text(text.replace(old, new), "utf-8")
        command = [sys.executable, copy / "barlow.py", *toy_flags("barlow", data, "run", SMALL)]
        return subprocess.run(command, capture_output=True, text=True).stderr

    train(data, flags=SMALL)
    assert "already finished" in after("common.py", "is no multiple of", "does not divide by")
    said = after("small_data_ssl/augment.py", "images.flip(3)", "images.flip(2)")
    assert "--restart" in said and "finished" not in said


def test_an_edit_while_the_images_are_decoded_is_not_taken_for_the_runs_code(data, monkeypatch):
    edited, load = BARLOW.replace(LOSS, "return invariance"), datasets.for_pretraining
    with monkeypatch.context() as patch:
        edit = Path("mine.py").write_text
        patch.setattr(datasets, "for_pretraining", lambda *x: edit(edited, "utf-8") and load(*x))
        mine(data)
    with pytest.raises(SystemExit, match="--restart"):
        mine(data, text=edited)
    mine(data)


def test_an_accepted_edit_stays_accepted_by_the_script_the_probe_and_fisher(data, capsys):
    edited, scoring = f"UNUSED = 1\n{BARLOW}", ["--data", str(data), "--protocol", "knn"]
    probe.main([str(mine(data) / "final.pt"), *scoring])
    mine(data, "--seed 1", "new", edited)
    with pytest.raises(InputError, match="--resume") as error:
        fisher.main(["run", "--batches", "2"])
    _, script, *words = shlex.split(str(error.value).rpartition(": ")[2])
    run_script(script, words)
    capsys.readouterr()
    mine(data, text=edited)
    assert "already finished" in capsys.readouterr().err
    fisher.main(["run", "--batches", "2"])
    probe.main(["run/final.pt", "new/final.pt", *scoring])
    old, new = read_csv("runs/probe.csv")
    assert old["code"] == new["code"]
    assert json.loads(Path("run/run.json").read_text())["earlier_code"] == [
        torch.load("run/final.pt")["code"]
    ]


def test_resume_extends_a_run_with_the_typed_epochs_alone(data):
    mine(data, text=f"UNUSED = 1\n{BARLOW}")
    longer = mine(data, "--epochs 4", "longer")
    run_script("mine.py", "--out run --resume --epochs 4".split())
    assert_identical(final(Path("run")), final(longer))


@pytest.mark.parametrize(
    ("stored", "typed"),
    [("", "--lr 0.1"), ("", "--seed 1"), ("--lr 0.1", "--lr 5e-4"), ("--steps 4", "--steps 8")]
    + [("--steps 4", "--epochs 9"), ("--schedule cosine", "--epochs 9")],
)
def test_a_flag_that_resume_cannot_honour_is_refused_and_init_works(data, stored, typed):
    before = contents(mine(data, stored))
    with pytest.raises(SystemExit, match=f"{typed.split()[0]} .*--init run.final.pt"):
        run_script("mine.py", f"--out run --resume {typed}".split())
    assert contents(Path("run")) == before
    assert (mine(data, f"{stored} {typed} --init run/final.pt", "on") / "final.pt").exists()


def test_resume_starts_no_new_run(data):
    with pytest.raises(InputError, match="--out"):
        train(data, "mistyped", "--resume")
    assert not Path("mistyped").exists()


def test_a_run_goes_on_after_its_labels_are_corrected(data, monkeypatch):
    images = Path(shutil.copytree(data / "train", "set"))
    rows = [[f"{p.parent.name}/{p.name}", p.parent.name] for p in sorted(images.glob("*/*"))]

    def table():
        with open("set/labels.csv", "w", newline="") as file:
            csv.writer(file).writerows([["file", "label"], *rows])
        return Path("set/labels.csv")

    flags = f"{SMALL} --schedule cosine --epochs 3 --cache cache"
    unbroken = train(table(), "unbroken", flags)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        steer(patch, stop_at(3), saving_share=float("inf"))
        train(table(), flags=flags)
    for row in rows[:4]:
        row[1] = "class3"
    assert_identical(final(train(table(), flags=flags)), final(unbroken))
    assert final(train(table(), "fresh", flags)).keys() == final(unbroken).keys()
    assert torch.load("fresh/final.pt")["fingerprint"] != torch.load("run/final.pt")["fingerprint"]
    fisher.main(["unbroken", "--batches", "2"])


def test_restart_moves_only_our_files_and_goes_on_when_it_is_repeated(data, monkeypatch, capsys):
    run = mine(data, "--lr 0.1")
    for name in ("logits.csv", "my_classifier.pt", "fisher_notes.csv"):
        (run / name).write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        steer(patch, stop_at(3), saving_share=float("inf"))
        mine(data, "--restart")
    mine(data, "--restart")
    assert "resuming from step 2" in capsys.readouterr().err and not Path("run.2").exists()
    assert [(run / name).read_text() for name in ("logits.csv", "my_classifier.pt")] == ["mine"] * 2
    assert (run / "fisher_notes.csv").exists() and Path("run.1/final.pt").exists()


def test_a_users_run_json_is_not_replaced(data):
    Path("run").mkdir()
    Path("run/run.json").write_text("mine")
    with pytest.raises(InputError, match="run.json"):
        train(data)
    assert contents(Path("run"))["run.json"] == b"mine"


def test_training_does_not_wait_for_best_pt_to_be_written(data, monkeypatch):
    """The disk stalls until the last step, and still every file ends as it should."""
    flags, scores = "--image-size 8 --save-every 0", {"knn": [0, 1, 2, 3, 4, 0]}
    with monkeypatch.context() as patch:
        steer(patch, **scores)
        usual = train(data, "usual", flags)
    last_step, save, written = threading.Event(), checkpoints.save, []

    def stalling(path, checkpoint):
        assert path.name != "best.pt" or last_step.wait(60)
        written.append(path.name)
        save(path, checkpoint)

    monkeypatch.setattr(checkpoints, "save", stalling)
    steer(monkeypatch, lambda run: run.state.step == 9 and last_step.set(), 1e-9, **scores)
    assert_same_run(train(data, flags=flags), usual)
    assert written.count("best.pt") <= 2  # of the four, those that were outdated were skipped


def test_snapshots_by_steps_need_not_fall_on_epochs(data):
    run = train(data, flags="--image-size 8 --save-steps 3")
    assert [torch.load(path)["step"] for path in sorted(run.glob("step_*.pt"))] == [0, 3, 6, 9]
    assert not [*run.glob("epoch_*")]
    assert_identical(final(run), final(train(data, "usual", "--image-size 8")))


@pytest.mark.parametrize("seed", range(int(os.getenv("SERIES", "4"))))
def test_any_series_of_events_gives_a_fresh_runs_result_or_advice_that_works(
    seed, data, monkeypatch
):
    rng, fresh = random.Random(seed), {}
    wording, weight, epochs, lr = BARLOW, 1, 2, 5e-4
    is_mixed = False  # whether --resume has accepted a real edit

    def command(*more, out="run"):
        text = wording.replace(LOSS, f"{LOSS} * {weight}")
        return mine(data, " ".join([f"--epochs {epochs} --lr {lr}", *more]), out, text)

    for _ in range(8):
        event = rng.choice(["reword", "edit", "kill", "extend", "other lr", "repeat"])
        wording = wording.replace(*rng.choice(HARMLESS)) if event == "reword" else wording
        weight, lr = weight + (event == "edit"), lr * (2 if event == "other lr" else 1)
        epochs += event in ("extend", "kill")
        more, stop = rng.choice([[], [], ["--restart"]]), stop_at(rng.randrange(2 * epochs))
        for attempt in range(3):
            with monkeypatch.context() as patch:
                steer(
                    patch, stop if event == "kill" else None, saving_share=rng.choice([1e-9, 1e9])
                )
                try:
                    command(*more)
                    break
                except SystemExit as end:
                    if end.code == 130:
                        event, more = "repeat", [x for x in more if x == "--restart"]
                        continue
                    assert event in ("edit", "other lr") and not attempt, end.code
                    more = [rng.choice([x for x in ("--restart", "--resume") if x in end.code])]
        is_mixed = "--restart" not in more and (is_mixed or "--resume" in more)
        assert bool(json.loads(Path("run/run.json").read_text())["earlier_code"]) == is_mixed
        if not is_mixed:
            if (key := (weight, epochs, lr)) not in fresh:
                fresh[key] = final(command(out=f"fresh{len(fresh)}"))
            assert_identical(final(Path("run")), fresh[key])
