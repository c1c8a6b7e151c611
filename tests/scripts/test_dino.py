"""dino.py against the equation and lightly, and the mistakes that are usual with it."""

import math

import pytest
import torch
from helpers import (
    assert_identical,
    assert_moving_average,
    assert_only_matrices_decay,
    assert_same_loss,
    part,
    read_csv,
    record_steps,
    scrambled,
    train,
)
from torch.testing import assert_close

import dino


def small(**settings):
    cfg = dino.Config(arch="micro", image_size=32, prototypes=12, head_width=16, **settings)
    model = scrambled(dino.Model(cfg))
    model.centre.normal_(std=0.05)
    return model, model.views(torch.rand(3, 3, 32, 32))


def scores(network, views):
    """One crop at a time, through torch's own weight normalisation with a gain of 1."""
    last = torch._weight_norm(network.prototypes.weight, torch.ones(12, 1), 0)
    projections = [network.head(network.encoder(crop)) for crops in views for crop in crops]
    return [z / z.norm(dim=1, keepdim=True) @ last.T for z in projections]


@pytest.mark.parametrize("crops", [0, 3])
def test_model_equals_the_equation(crops):
    model, views = small(drop_path=0, small_crops=crops)
    teacher, student, terms = scores(model.teacher, views[:1]), scores(model.student, views), []
    for i in range(2):
        for j in set(range(2 + crops)) - {i}:
            for image in range(3):
                q = torch.exp((teacher[i][image] - model.centre) / 0.04)
                p = torch.exp(student[j][image] / 0.1)
                terms.append(-(q / q.sum() * torch.log(p / p.sum())).sum())
    assert_same_loss(model(*views), sum(terms) / len(terms), model.parameters())


def test_model_equals_lightly():
    loss = pytest.importorskip("lightly.loss").DINOLoss(12)
    model, views = small(drop_path=0)
    loss.center.copy_(model.centre)
    expected = loss(scores(model.teacher, views[:1]), scores(model.student, views))
    assert_same_loss(model(*views), expected, model.parameters())


def test_uniform_collapse_costs_log_k():
    loss = dino.dino_loss(torch.zeros(6, 2, 4096), torch.full((2, 2, 4096), 1 / 4096), 0.1)
    assert loss == pytest.approx(8.318, abs=1e-3)


def test_crops_and_drop_path():
    model, (large, little) = small(drop_path=0.5)
    assert (large.shape, little.shape) == ((2, 3, 3, 32, 32), (4, 3, 3, 16, 16))
    model.train()
    assert torch.equal(model.teacher(large), model.teacher(large))
    assert not torch.equal(model.student(large), model.student(large))


def test_the_loop(data, monkeypatch):
    raw, forward = [], dino.Model.forward
    monkeypatch.setattr(
        dino.Model, "forward", lambda m, *v: raw.append(m.teacher(v[0])) or forward(m, *v)
    )
    steps = record_steps(data, "dino", "--momentum 0.5 --clip 0.05")
    assert_identical(part(steps[0].before, "teacher."), part(steps[0].before, "student."))
    centre = torch.zeros(1024)
    for t, step in enumerate(steps):
        wave = (1 + math.cos(math.pi * t / 4)) / 2
        assert_moving_average(step, "teacher.", "student.", 1 - 0.5 * wave)
        assert_only_matrices_decay(step, 0.4 - 0.36 * wave)
        assert_close(step.before["centre"], centre)  # used before it is updated
        centre = 0.9 * centre + 0.1 * raw[t].mean(dim=(0, 1))
        norms = torch.stack([grad.norm() for grad in step.grads.values()])
        assert norms.max() <= 0.05 * 1.001 and (norms > 0.0499).sum() > 1  # each clipped alone
        name = "student.prototypes.weight"
        assert torch.equal(step.before[name], step.after[name]) == (t < 2)  # for one epoch
    final = torch.load("run/final.pt")
    assert_close(final["model"]["centre"], centre)
    assert_identical(final["encoder"], part(steps[-1].after, "teacher.encoder."))


@pytest.mark.parametrize(
    ("flags", "column", "value", "name"),
    [
        ("--teacher-temperature 10", "teacher_entropy", math.log(8), "uniform targets"),
        ("--teacher-temperature 0.001 --centre-momentum 1", "usage_entropy", 0, "one prototype"),
        ("--lr 0 --centre-momentum 1", "usage_entropy", None, "for all images"),
    ],
)
def test_each_collapse_is_named(data, capsys, monkeypatch, flags, column, value, name):
    monkeypatch.setattr(dino.common, "normalize", torch.zeros_like)  # all crops look the same
    run = train(
        data,
        flags=f"--schedule cosine --epochs 2 --eval-every 0 --prototypes 8 {flags}",
        method="dino",
    )
    row = read_csv(run / "log.csv")[-1]
    value = float(row["teacher_entropy"]) if value is None else value
    assert float(row[column]) == pytest.approx(value, abs=0.05)
    said = capsys.readouterr().err
    assert name in said and said.count("collapse") == 1
