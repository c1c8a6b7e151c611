"""Our own recipe against its equations written out, torch's Muon, and what its start promises."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_loss, record_steps, scrambled
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import barlow
import common
from extras import frugal
from small_data_ssl import augment, optimizers


def build(**flags):
    cfg = frugal.Config(**flags)
    return frugal.Model(cfg), cfg


def test_the_loss_equals_the_equation():
    model = scrambled(build(arch="micro", image_size=32, crops=3)[0])
    views = model.views(torch.rand(4, 3, 32, 32))
    means = [model.encoder.tokens(view)[:, 1:].mean(dim=1) for view in views]
    z, expected = [[row / row.norm() for row in view] for view in means], 0
    for v in range(3):
        others = [sum(z[u][j] for u in range(3) if u != v) for j in range(4)]
        for i in range(4):
            scores = [torch.exp(z[v][i] @ p / p.norm() / 0.05) for p in others]
            expected += -torch.log(scores[i] / sum(scores)) / 12
    assert_same_loss(model(*views), expected, model.parameters())


def test_a_collapse_costs_log_b():
    assert frugal.prototype_loss(torch.ones(4, 50, 8), 0.1) == pytest.approx(3.912, abs=0.001)


def test_each_view_is_its_own_draw_of_the_right_image():
    model, _ = build(arch="micro", colour=False, mix=0)
    levels = torch.tensor([0.0, 0.3, 0.6]).view(3, 1, 1, 1)
    views = torch.stack(model.views(levels + 0.01 * torch.rand(3, 64, 64)))
    assert views.shape == (4, 3, 3, 32, 32) and len(views.flatten(0, 1).unique(dim=0)) == 12
    expected = common.normalize(levels.expand(3, 3, 32, 32))
    assert_close(views, expected.expand_as(views), atol=0.1, rtol=0)


def test_most_images_take_up_to_half_of_another_and_all_their_views_show_that_blend():
    model, _ = build(arch="micro", image_size=16, colour=False)
    levels = torch.arange(8000.0) % 2  # so each one's partner is its opposite
    views = torch.stack(model.views(levels.view(-1, 1, 1, 1).expand(-1, 3, 16, 16)))
    shares = (views[:, :, 0, 0, 0] * 0.229 + 0.485 - levels).abs()
    assert_close(shares, shares[:1].expand_as(shares))
    blended = shares[0][shares[0] > 1e-5]
    assert len(blended) / 8000 == pytest.approx(0.7, abs=0.03)
    assert blended.max() <= 0.5 and blended.mean().item() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("mild", "grey", "brightness"), [(True, 0.1, 0.24), (False, 0.2, 0.4)])
def test_colours_change_mildly_or_as_barlows_do(mild, grey, brightness):
    model, _ = build(arch="micro", image_size=16, mix=0, mild=mild)

    def pixels(colour):
        views = torch.cat(model.views(torch.tensor(colour).view(3, 1, 1).expand(500, 3, 16, 16)))
        return views[:, :, 0, 0] * torch.tensor(augment.STD) + torch.tensor(augment.MEAN)

    is_grey = pixels([0.6, 0.3, 0.1]).std(dim=1) < 1e-4
    assert is_grey.float().mean().item() == pytest.approx(grey, abs=0.03)
    assert (pixels([0.5] * 3) / 0.5 - 1).abs().max().item() == pytest.approx(brightness, abs=0.01)


@pytest.mark.parametrize(("size", "grid", "side"), [(8, None, 8), (72, None, 32), (64, 3, 24)])
def test_a_view_is_whole_patches(size, grid, side):
    model, _ = build(arch="micro", image_size=size, crop_grid=grid)
    views = model.views(torch.rand(2, 3, size, size))
    assert views[0].shape == (2, 3, side, side) and model(*views).isfinite()


def test_a_smallest_crop_above_the_largest_is_refused():
    with pytest.raises(common.InputError, match="--min-crop 0.5 is above --max-crop 0.4"):
        frugal.Config(min_crop=0.5)


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalizing_keeps_the_directions_and_levels_their_lengths(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape, dtype=torch.double), full_matrices=False)
    lengths = torch.logspace(0, -2, 16) * torch.tensor([1e-4, 1, 1e4]).view(3, 1, 1)
    levelled = u.mT @ optimizers.orthogonalize(u * lengths @ vh) @ vh.mT
    diagonal = levelled.diagonal(dim1=1, dim2=2)
    assert_close(levelled, diagonal.diag_embed())
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25


def test_a_zero_gradient_gives_no_update():
    assert not optimizers.orthogonalize(torch.zeros(1, 4, 4)).any()


@pytest.mark.parametrize("muon", [True, False])
def test_the_optimiser_is_torchs_muon_and_adamw(muon):
    if muon and not hasattr(torch.optim, "Muon"):
        pytest.skip("torch has Muon from 2.9")
    ours, cfg = build(arch="micro", image_size=16, muon=muon, lr=0.01, weight_decay=2.0)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    layers = ("qkv.weight", "attn.proj.weight", "fc1.weight", "fc2.weight") if muon else ()
    named = dict(theirs.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.endswith(layers)]
    groups = [{"params": [p], "weight_decay": 2.0 * (p.ndim > 1)} for p in named.values()]
    optimisers = [frugal.optimizer(ours, cfg), torch.optim.AdamW(groups, 0.01)]
    if muon:
        optimisers += [torch.optim.Muon(matrices, 0.01, 2.0, adjust_lr_fn="match_rms_adamw")]
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for a, b, old in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (a - b).norm() < 0.03 * (b - old).norm()  # torch's is in bf16


@pytest.mark.parametrize("overflows", [False, True])
def test_fp16s_scaler_changes_no_step_but_skips_one_that_overflows(overflows):
    model, cfg = build(arch="micro", image_size=16)
    expected, views = copy.deepcopy(model), model.views(torch.rand(4, 3, 16, 16))
    opt, scaler = frugal.optimizer(model, cfg), torch.GradScaler("cpu")
    scaler.scale(model(*views)).backward()
    if overflows:
        model.encoder.norm.bias.grad[0] = torch.inf
    else:
        expected(*views).backward()
        frugal.optimizer(expected, cfg).step()
    scaler.unscale_(opt)
    scaler.step(opt)
    assert_close(model.state_dict(), expected.state_dict())


def test_the_schedule_reaches_muon(data):
    for step in record_steps(data, "extras.frugal", "--weight-decay 0"):  # four warm-up steps
        name = "encoder.blocks.0.mlp.fc1.weight"
        largest = torch.linalg.matrix_norm(step.after[name] - step.before[name], ord=2)
        assert largest / (step.lr * 0.2 * 256**0.5) == pytest.approx(1.15, abs=0.1)


@pytest.mark.parametrize("patch", [4, 8])
def test_the_first_filters_favour_edges_and_colour(patch):
    """At ViT-Tiny's width no direction of a patch is lost, so each has exactly its own gain."""
    filters = build(patch_size=patch)[0].encoder.patch_embed.proj.weight.flatten(1)

    def gain(colour, frequency):
        wave = torch.cos(torch.pi * frequency * (torch.arange(patch) + 0.5) / patch)
        pixels = torch.tensor(colour).view(3, 1, 1) * wave.expand(patch, patch)
        return (filters @ F.normalize(pixels.flatten(), dim=0)).norm().item()

    brightness = gain([1, 1, 1], 0)
    assert gain([1, 1, 1], 3) / brightness == pytest.approx((3.4 / 0.4) ** 0.7, rel=1e-4)
    assert gain([1, -1, 0], 0) / brightness == pytest.approx(2.5, rel=1e-4)


def test_without_whitening_the_encoder_is_barlows():
    torch.manual_seed(0)
    ours = build(arch="micro", whiten=False)[0].encoder
    torch.manual_seed(0)
    assert_close(ours.state_dict(), barlow.Model(barlow.Config(arch="micro")).encoder.state_dict())


def test_its_arithmetic_beside_barlows(monkeypatch):
    """The matrix products of a whole step, for each image."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)  # it has none, and needs data

    def gigaflops(script):
        cfg = script.Config()
        with torch.device("meta"):
            model = script.Model(cfg)
            views = model.views(torch.empty(cfg.batch_size, 3, 64, 64))
        with FlopCounterMode(display=False) as counter:
            model(*views).backward()
            if script is frugal:
                frugal.optimizer(model, cfg).step()
        return counter.get_total_flops() / cfg.batch_size / 1e9

    assert [gigaflops(barlow), gigaflops(frugal)] == pytest.approx([4.15, 2.68], abs=0.01)
