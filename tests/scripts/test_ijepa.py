"""ijepa.py against the literal method, the official sampler's statistics, and usual mistakes."""

import math
from collections import Counter

import numpy as np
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
    repaint,
    scrambled,
    train,
)

import common
import ijepa


def small(count=3, **settings):
    cfg = ijepa.Config(arch="micro", predictor_width=32, predictor_depth=2, **settings)
    model = scrambled(ijepa.Model(cfg))
    return model, model.views(torch.rand(count, 3, 64, 64))


def literal_loss(model, view, contexts, targets):
    """One image, context and target block at a time."""
    predictor, terms = model.predictor, []

    def encode(encoder, image, patches):
        x = encoder.patch_embed.proj(image).flatten(1).T + encoder.pos_embed[0]
        return encoder.norm(encoder.blocks(x[None, patches]))[0]

    for image, its_contexts, its_targets in zip(view, contexts, targets, strict=True):
        h = encode(model.teacher, image, torch.arange(64))
        h = h - h.mean(dim=1, keepdim=True)
        h = h / (h.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()
        for context in its_contexts:
            seen = predictor.embed(encode(model.encoder, image, context))
            for target in its_targets:
                x = torch.cat([seen, predictor.mask_token[0].expand(len(target), -1)])
                x = predictor.blocks((x + predictor.positions[torch.cat([context, target])])[None])
                r = (predictor.project(predictor.norm(x[0, len(context) :])) - h[target]).abs()
                terms.append(torch.where(r < 1, r**2 / 2, r - 0.5).mean())
    return sum(terms) / len(terms)


@pytest.mark.parametrize("settings", [{}, {"masks": "official", "contexts": 2, "targets": 3}])
def test_model_equals_the_literal_form(settings):
    model, views = small(**settings)
    assert_same_loss(model(*views), literal_loss(model, *views), model.parameters())


def test_the_student_sees_only_the_context_and_the_teacher_sees_all():
    model, (view, contexts, targets) = small()
    outputs = []
    model.encoder.norm.register_forward_hook(lambda _, __, tokens: outputs.append(tokens))
    in_context = repaint(view, contexts[:, 0, :1])
    for changed in (view, repaint(view, targets.flatten(1)), in_context):
        model(changed, contexts, targets)
    assert torch.equal(outputs[0], outputs[1]) and not torch.allclose(outputs[0], outputs[2])
    assert not torch.allclose(model.answers(view, targets), model.answers(in_context, targets))


def test_defaults_are_the_thesis():
    thesis = {"batch_size": 512, "epochs": 300, "schedule": "cosine", "warmup_epochs": 10}
    thesis |= {"start_lr": 2e-4, "lr": 1e-3, "final_lr": 1e-6, "momentum": 0.996, "min_crop": 0.5}
    thesis |= {"weight_decay": 0.04, "final_weight_decay": 0.4, "eval_every": 5, "min_keep": 4}
    thesis |= {"predictor_depth": 6, "predictor_width": 192, "jitter": 0, "blur": False}
    cfg = common.parse(ijepa.Config, [])
    assert vars(cfg).items() >= thesis.items()
    encoder = ijepa.Model(cfg).encoder
    assert sum(p.numel() for p in encoder.parameters() if p.requires_grad) == 5_375_808


def test_the_loop(data, capsys):
    steps = record_steps(data, "ijepa", "--momentum 0.5 --warmup-steps 2 --final-lr 1e-4")
    assert [step.lr for step in steps] == pytest.approx([6e-4, 1e-3, 1e-3, 5.5e-4])
    assert_identical(part(steps[0].before, "teacher."), part(steps[0].before, "encoder."))
    for t, step in enumerate(steps):
        assert_moving_average(step, "teacher.", "encoder.", 0.5 + 0.5 * t / 4)
        assert_only_matrices_decay(step, 0.4 - 0.36 * (1 + math.cos(math.pi * t / 4)) / 2)
    final = torch.load("run/final.pt")
    assert final["pool"] == "mean" and "cls_token" not in final["encoder"]
    assert_identical(final["encoder"], part(steps[-1].after, "teacher."))
    assert "its random initial weights" in capsys.readouterr().err


def test_warm_up_in_epochs_and_diagnostics_every_fifth(data):
    flags = "--arch micro --image-size 32 --n 16 --batch-size 8 --epochs 11 --predictor-depth 1"
    flags += " --jitter 0.25 --blur --target-scale 0.1 0.15 --precision fp32 --out run"
    for _ in range(2):  # the second time, it is recognised as the same run
        ijepa.main(common.parse(ijepa.Config, [*flags.split(), "--data", str(data)]))
    log = read_csv("run/log.csv")[1:]
    assert [row["phase"] for row in log] == ["warmup"] * 10 + ["cosine"]
    columns = "knn effective_rank participation_ratio top_eigenvalue_share ridge_gap cka"
    for column in columns.split():
        assert [row["epoch"] for row in log if row[column]] == ["5", "10", "11"]


def test_another_methods_folder_is_refused(data):
    train(data, flags="--epochs 1 --eval-every 0 --min-cooldown-steps 0")
    with pytest.raises(common.InputError, match="made with barlow, not ijepa"):
        train(data, method="ijepa")


def test_diagnostics_equal_their_definitions():
    model, (view, contexts, targets) = small(count=20)
    with torch.no_grad():
        tokens = model.encoder.tokens(view, keep=contexts[:, 0])
        predictions = model.predictor(tokens, contexts[:, 0], targets)
    x = tokens.mean(1).double().numpy()
    p, y = (z.mean((1, 2)).double().numpy() for z in (predictions, model.answers(view, targets)))
    centre = np.eye(20) - 1 / 20
    k, m = centre @ p @ p.T @ centre, centre @ y @ y.T @ centre  # CKA by Gram matrices
    design = np.block([[x, np.ones((20, 1))], [np.eye(64), np.zeros((64, 1))]])  # ridge, by rows
    fitted = design[:20] @ np.linalg.lstsq(design, np.r_[y, np.zeros((64, 64))], rcond=None)[0]
    ours = ijepa.diagnose(model, view, contexts, targets)
    assert ours["cka"] == pytest.approx(
        (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum()), 1e-4
    )
    own_error = (predictions - model.answers(view, targets)).square().mean().item()
    assert ours["ridge_gap"] == pytest.approx(((fitted - y) ** 2).mean() - own_error, 1e-4)


# Masks


def sampler(**settings):
    masks = ijepa.mask_sampler(ijepa.Config(**settings), 8)
    return lambda batch: masks(batch, torch.device("cpu"))


def shape(indices):
    """Height and width, of indices that must fill a rectangle."""
    rows, columns = ({divmod(i, 8)[axis] for i in indices} for axis in (0, 1))
    height, width = max(rows) - min(rows) + 1, max(columns) - min(columns) + 1
    assert len(set(indices)) == height * width
    return height, width


def shares(values):
    return {value: 100 * count / len(values) for value, count in Counter(values).items()}


def by_row(indices):
    return 100 * (indices.flatten() // 8).bincount(minlength=8) / indices.numel()


def overlaps(contexts, targets):
    return (contexts.flatten(1)[:, :, None] == targets.flatten(1)[:, None]).any()


TARGET_SHAPES = {(2, 3): 12.2, (3, 3): 63.1, (4, 3): 24.7}  # of the official collator, in percent


def test_official_masks_have_the_official_collators_statistics():
    masks = sampler(masks="official")
    batches = [masks(256) for _ in range(500)]
    lengths = {12: 21.8, 18: 53.0, 24: 10.7, 25: 3.6, 31: 9.1, 37: 1.8}
    assert shares([c.shape[2] for c, _ in batches]) == pytest.approx(lengths, abs=5)
    assert shares([shape(t[0, 0].tolist()) for _, t in batches]) == pytest.approx(
        TARGET_SHAPES, abs=5
    )
    contexts, targets = (
        torch.cat([m.flatten() for m in kind]) for kind in zip(*batches, strict=True)
    )
    assert by_row(contexts).tolist() == pytest.approx([15, 21, 17, 15, 14, 12, 6, 0], abs=1.2)
    for used in (contexts, targets):
        assert used.unique().tolist() == [
            8 * row + column for row in range(7) for column in range(7)
        ]
    assert not any(overlaps(*batch) for batch in batches[:50])


def test_even_masks_are_static_cover_every_patch_and_lean_nowhere():
    masks = sampler()
    assert {tuple(m.shape for m in masks(4)) for _ in range(30)} == {((4, 1, 19), (4, 2, 12))}
    contexts, targets = masks(8000)
    assert shares([shape(t) for t in targets[:, 0].tolist()]) == pytest.approx(TARGET_SHAPES, abs=2)
    assert not overlaps(contexts, targets) and contexts.sort().values.diff().min() > 0
    for used in (contexts, targets):
        assert len(used.unique()) == 64
        assert (by_row(used) - by_row(used).flip(0)).abs().max() < 0.7
    # A context comes from one 6 x 6 or 7 x 7 block, unless the targets leave too little of it.
    heights = (contexts // 8).amax(dim=2) - (contexts // 8).amin(dim=2) + 1
    assert (heights <= 6).float().mean() > 0.7


@pytest.mark.parametrize("masks", ["even", "official"])
def test_overlap_is_a_flag_and_imagenets_masks_can_be_drawn(masks):
    assert overlaps(*sampler(masks=masks, allow_overlap=True)(64))
    assert sampler(masks=masks, targets=4)(64)[0].shape[2] > 4
    imagenet = {"context_scale": (0.85, 1), "target_scale": (0.15, 0.2), "targets": 4}
    contexts, targets = sampler(masks=masks, target_aspect=(0.75, 1.5), min_keep=8, **imagenet)(250)
    assert contexts.shape[2] > 8 and targets.shape[1] == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"masks": "official", "min_keep": 10},  # the official sampler would never return
        {"min_keep": 36},
        {"targets": 5},
        {"target_scale": (0.7, 0.9)},
        {"target_scale": (0, 0.01)},
    ],
)
def test_impossible_masks_are_refused_at_once(settings):
    with pytest.raises(common.InputError):
        sampler(**settings)
