"""moco.py against the equation and lightly, and the mistakes that are usual with it."""

import math

import pytest
import torch
from helpers import (
    assert_identical,
    assert_moving_average,
    assert_same_loss,
    part,
    record_steps,
    scrambled,
)

import moco


def literal_loss(queries, keys, tau=0.2):
    total = 0
    for i, q in enumerate(queries):
        scores = [torch.exp(q @ k / q.norm() / k.norm() / tau) for k in keys]
        total += -torch.log(scores[i] / sum(scores))
    return 2 * tau * total / len(queries)


def test_model_equals_the_symmetric_equation():
    model = scrambled(moco.Model(moco.Config(arch="micro", image_size=16, head_width=32)))
    views = model.views(torch.rand(6, 3, 16, 16))
    q_a, q_b = (model.predictor(model.projector(model.encoder(view))) for view in views)
    k_a, k_b = (model.teacher(view) for view in views)
    expected = literal_loss(q_a, k_b) + literal_loss(q_b, k_a)
    assert_same_loss(model(*views), expected, model.parameters())


def test_loss_equals_lightly():
    """lightly takes its negatives from a bank, so each query's is filled with the other keys."""
    losses = pytest.importorskip("lightly.loss")
    queries, keys = torch.randn(5, 8, requires_grad=True), torch.randn(5, 8)
    expected = 0
    for i in range(5):
        loss = losses.NTXentLoss(temperature=0.2, memory_bank_size=(4, 8))
        loss.memory_bank.bank = torch.nn.functional.normalize(keys[torch.arange(5) != i])
        expected += 2 * 0.2 * loss(queries[i, None], keys[i, None]) / 5
    assert_same_loss(moco.contrastive_loss(queries, keys, 0.2), expected, [queries])


def test_collapse_costs_4_tau_log_b():
    same = torch.ones(250, 8)
    assert 2 * moco.contrastive_loss(same, same, 0.2) == pytest.approx(4.42, abs=0.005)


def test_both_heads_and_the_teacher_end_in_a_batch_norm_without_gain():
    model = scrambled(moco.Model(moco.Config(arch="micro", image_size=16)))
    images = torch.randn(16, 3, 16, 16)
    projections = model.student(images)
    for z in (projections, model.predictor(projections), model.eval().teacher(images)):
        assert z.shape == (16, 256) and z.mean(0).abs().max() < 1e-4
        assert (z.var(0, correction=0) - 1).abs().max() < 0.01


def test_initialisation_is_the_papers():
    model = moco.Model(moco.Config())
    assert_identical(model.teacher.state_dict(), model.student.state_dict())  # so no predictor
    weights, bound = model.encoder.state_dict(), math.sqrt(6 / (192 + 192))
    for name in ("patch_embed.proj.weight", "blocks.3.attn.qkv.weight"):
        assert weights[name].abs().max() == pytest.approx(bound, rel=0.01)
    assert 0 < weights["cls_token"].abs().max() < 1e-5


def test_the_loop(data):
    steps = record_steps(data, "moco", "--momentum 0.5")
    for t, step in enumerate(steps):
        momentum = 1 - 0.5 * (1 + math.cos(math.pi * t / 4)) / 2
        assert_moving_average(step, "teacher.0.", "encoder.", momentum)
        assert_moving_average(step, "teacher.1.", "projector.", momentum)
        assert {step.decay[name] for name in step.grads} == {0.1}
    first, last = steps[0].before, steps[-1].after
    for frozen in ("encoder.patch_embed", "encoder.pos_embed"):
        assert_identical(part(first, frozen), part(last, frozen))
    assert_identical(torch.load("run/final.pt")["encoder"], part(last, "encoder."))
