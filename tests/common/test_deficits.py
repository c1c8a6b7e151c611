"""Gaussian noise in place of the images, and the sensitivity score."""

import importlib
from pathlib import Path

import pytest
import torch
from helpers import METHODS, assert_identical, read_csv, right_on, steer, train

import common
import probe
from small_data_ssl import scores
from small_data_ssl.cli import InputError


@pytest.mark.parametrize("method", METHODS)
def test_only_the_window_is_noise(method, data, monkeypatch):
    model, batches = importlib.import_module(method).Model, []
    views = model.views
    monkeypatch.setattr(model, "views", lambda m, x: batches.append(x) or views(m, x))
    flags = "--schedule cosine --epochs 4 --n 8 --eval-every 0 --save-every 0"
    train(data, "clean", flags, method)
    run = train(data, "deprived", f"{flags} --deficit 1:2", method)
    assert_identical(batches[0:4:3], batches[4:8:3])
    noise = common.normalize(torch.cat(batches[5:7]))
    assert abs(noise.mean()) < 0.02 and 0.94 < noise.std() < 1.0  # clipping takes a little
    assert abs((noise[..., 1:] * noise[..., :-1]).mean()) < 0.02  # neighbours are unrelated
    assert abs((noise[:8] * noise[8:]).mean()) < 0.02  # and so are the steps
    assert [row["deficit"] for row in read_csv(run / "log.csv")] == ["", "0.0", "1.0", "1.0", "0.0"]


@pytest.mark.parametrize(("deficit", "rewind"), [("2:1", 8), ("3:2", 10)])
def test_a_rewind_never_undoes_a_deficit(data, monkeypatch, capsys, deficit, rewind):
    steer(monkeypatch, knn=range(99, 0, -1))
    run = train(data, flags=f"--deficit {deficit}")
    said = capsys.readouterr().err
    assert f"cooldown from step {rewind}" in said and "a rewind could undo the deficit" in said
    assert {r["deficit"] for r in read_csv(run / "log.csv") if r["phase"] == "cooldown"} == {"0.0"}


@pytest.mark.parametrize("deficit", ["5", "1:0", "a:b", "1:2:3", "0.5:1", "4:2"])
def test_a_bad_window_is_refused(data, deficit):
    with pytest.raises(InputError, match="--deficit (takes START:EPOCHS|4:2 goes beyond .* 5)"):
        train(data, flags=f"--deficit {deficit}")
    assert not Path("run").exists()


def test_sensitivity_is_the_clean_twins_score_less_this_one(data, monkeypatch):
    flags, accuracies = "--schedule cosine --epochs 2 --eval-every 0", iter([12, 8, 20, 39])
    runs = {"a": "--deficit 0:1", "b": "--deficit 0:1 --lr 0.1", "c": "", "d": "--seed 1"}
    paths = [str(train(data, out, f"{flags} {own}") / "final.pt") for out, own in runs.items()]
    monkeypatch.setattr(probe, "linear_probe", lambda *_: right_on([40, next(accuracies)]))
    probe.main([*paths, "--data", str(data)])
    rows = scores.read(Path("runs/probe.csv"))
    assert [row["sensitivity"] for row in rows] == ["20.00", "", "", ""]
