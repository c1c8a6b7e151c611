"""SimCLR, VICReg and DINOv2 against their equations and lightly, and their usual mistakes."""

import math

import pytest
import torch
from helpers import (
    assert_identical,
    assert_moving_average,
    assert_same_loss,
    record_steps,
    repaint,
    scrambled,
)
from torch.testing import assert_close

from extras import dinov2, simclr, vicreg

# SimCLR


def test_simclr_equals_the_equation():
    model = scrambled(simclr.Model(simclr.Config(arch="micro", image_size=16)))
    views = model.views(torch.rand(4, 3, 16, 16))
    z, expected = model.projector(torch.cat([model.encoder(view) for view in views])), 0
    for i, partner in enumerate([4, 5, 6, 7, 0, 1, 2, 3]):
        scores = {j: torch.exp(z[i] @ z[j] / z[i].norm() / z[j].norm() / 0.2) for j in range(8)}
        del scores[i]
        expected += -torch.log(scores[partner] / sum(scores.values())) / 4
    assert_same_loss(model(*views), expected, model.parameters())


def test_simclr_is_twice_lightlys_mean():
    theirs = pytest.importorskip("lightly.loss").NTXentLoss(0.1)
    z = torch.randn(12, 8, dtype=torch.double, requires_grad=True)
    assert_same_loss(simclr.simclr_loss(z, 0.1), 2 * theirs(z[:6], z[6:]), [z])


def test_simclrs_collapse_costs_2_log_2b_minus_1():
    assert simclr.simclr_loss(torch.ones(500, 8), 0.2) == pytest.approx(12.43, abs=0.005)


@pytest.mark.parametrize("script", [simclr, vicreg])
def test_each_view_of_each_image_has_its_own_draw_at_full_strength(script, monkeypatch):
    limits, jitter = [], script.common.random_jitter
    monkeypatch.setattr(
        script.common, "random_jitter", lambda x, **k: limits.append(k) or jitter(x, **k)
    )
    views = script.Model(script.Config(arch="micro")).views(
        torch.rand(3, 64, 64).expand(4, -1, -1, -1)
    )
    assert len(torch.cat(views).unique(dim=0)) == 8
    assert [list(k.values()) for k in limits] == 2 * [[0.8, 0.8, 0.8, 0.8, 0.2]]


# VICReg


def test_vicreg_equals_the_equation():
    model = scrambled(vicreg.Model(vicreg.Config(arch="micro", image_size=16, projector_width=5)))
    views = model.views(torch.rand(6, 3, 16, 16))
    a, b = (model.projector(model.encoder(view)) for view in views)
    expected = 25 * ((a - b) ** 2).sum() / (6 * 5)
    for z in (a, b):
        for i in range(5):
            for j in range(5):
                c = ((z[:, i] - z[:, i].mean()) * (z[:, j] - z[:, j].mean())).sum() / (6 - 1)
                expected += (
                    25 / 2 * (1 - (c + 1e-4) ** 0.5).clamp(min=0) / 5 if i == j else c**2 / 5
                )
    assert_same_loss(model(*views), expected, model.parameters())
    assert vicreg.variance(a) > 0  # or the hinge would be untested


def test_vicreg_equals_lightly_and_collapse_costs_24_75():
    theirs, cfg = pytest.importorskip("lightly.loss").VICRegLoss(), vicreg.Config()
    z = (torch.randn(2, 7, 9, dtype=torch.double) * torch.arange(9) / 4).requires_grad_()
    assert_same_loss(vicreg.vicreg_loss(*z, cfg), theirs(*z), [z])
    assert vicreg.vicreg_loss(*torch.ones(2, 250, 8), cfg) == pytest.approx(24.75)


def test_lars_equals_its_update_written_out():
    model = torch.nn.Linear(4, 3)
    opt = vicreg.Lars(model, lr=0.2, weight_decay=0.1)
    w, b, velocity_w, velocity_b = model.weight.detach().clone(), model.bias.detach().clone(), 0, 0
    for _ in range(3):
        model.weight.grad, model.bias.grad = torch.randn(3, 4), torch.randn(3)
        g = model.weight.grad + 0.1 * w
        velocity_w = 0.9 * velocity_w + g * 0.001 * w.norm() / g.norm()
        velocity_b = 0.9 * velocity_b + model.bias.grad
        w, b = w - 0.2 * velocity_w, b - 0.2 * velocity_b
        opt.step()
    assert_close([model.weight, model.bias], [w, b], atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize(
    ("script", "kind", "lr"), [(simclr, torch.optim.SGD, 0.3), (vicreg, vicreg.Lars, 0.2)]
)
def test_a_resnet_gets_the_critical_periods_papers_optimiser(script, kind, lr):
    opt = script.optimizer(torch.nn.Linear(2, 2), cfg := script.Config(arch="resnet50"))
    assert (type(opt), opt.defaults["lr"], opt.defaults["momentum"]) == (kind, lr, 0.9)
    assert cfg.weight_decay == (1e-4 if script is simclr else 1e-6) and cfg.clip == math.inf
    assert (script.Config().lr, script.Config(arch="resnet50", lr=0).lr) == (5e-4, 0)


# DINOv2


def small(**settings):
    sizes = {"arch": "micro", "image_size": 32, "prototypes": 12, "head_width": 16, "drop_path": 0}
    model = scrambled(dinov2.Model(dinov2.Config(**sizes, **settings)))
    model.centres.normal_(std=0.05)
    return model, model.views(torch.rand(3, 3, 32, 32))


@pytest.mark.parametrize("crops", [0, 2])
def test_dinov2_equals_the_equation(crops):
    model, (large, mask, *rest) = small(small_crops=crops, layer_scale=0.5)
    student, teacher, masks = model.student, model.teacher, mask.view(2, 3, 16)
    seen = [student(crop, own) for crop, own in zip(large, masks, strict=True)]
    ours = [student.head(x) for x in seen + [student(crop) for crops in rest for crop in crops]]
    theirs = [teacher.head(teacher(crop)) for crop in large]

    def h(t, s, centre):
        q, p = torch.exp((t - model.centres[centre]) / 0.04), torch.exp(s / 0.1)
        return -(q / q.sum() * torch.log(p / p.sum())).sum()

    expected = 0
    for i in range(2):
        x = seen[i][:, 0] / seen[i][:, 0].norm(dim=1, keepdim=True)
        for b in range(3):
            for j in set(range(2 + crops)) - {i}:
                expected += h(theirs[i][b, 0], ours[j][b, 0], 0) / 3 / (2 + max(2 * crops, 1))
            for n in (patches := masks[i, b].nonzero().flatten() + 1):
                expected += h(theirs[i][b, n], ours[i][b, n], 1) / len(patches) / 6
            expected -= 0.1 * min((x[b] - x[c]).norm() for c in {0, 1, 2} - {b}).log() / 3
    assert_same_loss(model(large, mask, *rest), expected, model.parameters())
    scores = torch.cat(theirs)
    assert mask.any()
    assert_close(model.means, torch.stack([scores[:, 0].mean(0), scores[:, 1:][mask].mean(0)]))


def test_dinov2s_terms_equal_lightly():
    losses = pytest.importorskip("lightly.loss")
    x, scores = torch.randn(7, 5, requires_grad=True), torch.randn(4, 9, 6, requires_grad=True)
    assert_same_loss(dinov2.koleo_loss(x), losses.KoLeoLoss()(x), [x])
    teacher, mask = torch.randn(4, 9, 6), torch.rand(4, 9) < torch.tensor([[0], [0.3], [0.6], [1]])
    theirs = losses.IBOTPatchLoss(6)(teacher[mask], scores[mask], mask.view(4, 3, 3))
    assert_same_loss(
        dinov2.ibot_loss(scores, (teacher / 0.04).softmax(2), mask, 0.1), theirs, [scores]
    )


def test_the_student_never_sees_a_masked_patch_but_keeps_its_token():
    model, (large, _, _) = small()
    mask, crops = (torch.arange(16) % 5 == 0).expand(3, 16), large[0]
    other = repaint(crops, torch.tensor([[0, 5, 10, 15]] * 3))
    assert_identical(model.student(crops, mask), model.student(other, mask))
    tokens = model.student(crops, mask)
    assert tokens.shape == (3, 17, 64) and not torch.equal(tokens[:, 1], tokens[:, 6])


def test_half_of_the_crops_are_masked_in_blocks_up_to_their_quota():
    mask = dinov2.common.block_masks(1000, 8, (0.1, 0.5), torch.device("cpu"))
    counts = mask.sum(dim=1).sort().values
    quotas = (64 * torch.linspace(0.1, 0.5, 501)[1:]).floor()
    assert not counts[:500].any() and counts[500] >= 4 and (counts[500:] <= quotas).all()
    assert counts.sum() > 0.9 * quotas.sum() and mask.any(dim=0).all()
    rows = mask.view(-1, 8, 8)
    assert (rows[..., 1:] & rows[..., :-1]).sum() > 0.6 * rows[..., 1:].sum()  # 0.3 if scattered
    assert 200 < mask[:500].any(dim=1).sum() < 300  # not all in the first view


def test_dinov2s_loop(data, monkeypatch):
    means, forward = [], dinov2.Model.forward
    monkeypatch.setattr(
        dinov2.Model, "forward", lambda m, *v: (forward(m, *v), means.append(m.means))[0]
    )
    steps, centres = record_steps(data, "extras.dinov2", "--momentum 0.5 --clip 0.05"), 0
    for t, step in enumerate(steps):
        assert_moving_average(step, "teacher.", "student.", 0.75 - math.cos(math.pi * t / 4) / 4)
        centres = 0.9 * centres + 0.1 * means[t]
        assert_close(step.after["centres"], centres)
        for in_head in (True, False):
            own = [g.flatten() for name, g in step.grads.items() if (".head." in name) == in_head]
            assert torch.cat(own).norm() <= 0.05 * 1.001
        for name in ("student.head.prototypes.weight", "student.head.gains"):
            assert torch.equal(step.before[name], step.after[name]) == (t < 2)
