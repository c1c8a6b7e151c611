"""--recipe small, and the opt-in flags that it uses."""

import importlib
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import METHODS, ROOT, assert_same_run, record_steps, train

import common
import dino
import moco
from extras import dinov2
from small_data_ssl import augment, scripts
from small_data_ssl.cli import InputError

EXTRAS = ["extras.simclr", "extras.vicreg", "extras.dinov2"]


@pytest.mark.parametrize("method", METHODS)
def test_the_recipe_lies_over_the_defaults_and_under_typed_flags(method):
    script = importlib.import_module(method)
    assert common.parse(script.Config, []) == script.Config()
    small = script.Config(**script.SMALL_RECIPE)
    assert common.parse(script.Config, ["--recipe", "small"]) == small and small.arch == "micro"
    for flags in (
        "--recipe small --arch tiny --no-colour",
        "--arch tiny --no-colour --recipe small",
    ):
        typed = common.parse(script.Config, flags.split())  # one of them is the plain default
        assert vars(typed) == vars(small) | {"arch": "tiny", "colour": False}


def test_a_copy_keeps_its_recipe_and_a_checkpoint_stores_the_values(data):
    script = scripts.load(Path(shutil.copy(ROOT / "moco.py", "mine.py")))
    flags = f"--recipe small --steps 1 --eval-every 0 --data {data}"
    script.main(common.parse(script.Config, flags.split()))
    (path,) = Path("runs").glob("mine_n40_seed42_small*/final.pt")
    assert torch.load(path)["config"].items() >= moco.SMALL_RECIPE.items()


@pytest.mark.parametrize("method", ["barlow", "moco", "dino", "mae", "ijepa", *EXTRAS])
def test_muon_moves_every_blocks_matrix_by_a_nearly_orthogonal_step(data, method):
    step = record_steps(data, method, "--muon --epochs 1 --n 32 --batch-size 32 --warmup-steps 0")[
        0
    ]
    matrices = [name for name, g in step.grads.items() if ".blocks." in name and g.ndim == 2]
    assert len(matrices) >= 16
    for name in matrices:
        update = step.before[name] * (1 - step.lr * step.decay[name]) - step.after[name]
        u, s, vh = torch.linalg.svd(step.grads[name], full_matrices=False)
        gains = (u.T @ update @ vh.T).diagonal() / (step.lr * 0.2 * math.sqrt(max(update.shape)))
        strong = gains[s > 0.02 * s.norm()]
        assert strong.min() > 0.6 and strong.max() < 1.25, name


@pytest.mark.parametrize("method", ["barlow", "moco", "dino", "mae", "ijepa", *EXTRAS])
def test_muon_changes_nothing_for_the_other_weights(method):
    script = importlib.import_module(method)
    model, found = script.Model(script.Config(arch="micro")), []
    names = {p: n for n, p in model.named_parameters() if p.requires_grad}
    for muon in (False, True):
        groups = script.optimizer(model, script.Config(muon=muon)).param_groups
        rules = {p: (g["weight_decay"], g["betas"]) for g in groups for p in g["params"]}
        found.append({name: rules[p] for p, name in names.items()})
    assert found[0] == found[1]


def test_muon_needs_blocks():
    with pytest.raises(InputError, match="--muon is for a ViT"):
        common.muon(torch.nn.Linear(2, 2), lr=1, weight_decay=0)


def test_a_run_with_every_small_flag_is_extended_exactly(data):
    flags = "--muon --linear-head --view-size 16 --max-crop 0.5 --min-cooldown-steps 1 --epochs"
    whole = train(data, "whole", f"{flags} 2")
    train(data, "parts", f"{flags} 1")
    parts = train(data, "parts", f"{flags} 2")
    for kept in parts.glob("*_1_epochs.*"):
        kept.unlink()
    assert_same_run(whole, parts)


@pytest.mark.parametrize("method", ["barlow", "moco", "dino", *EXTRAS])
def test_views_have_the_size_and_the_share_asked_for(method):
    script = importlib.import_module(method)
    flags = "--arch micro --no-colour --view-size 16 --min-crop 0.2 --max-crop 0.3"
    model = script.Model(common.parse(script.Config, flags.split()))
    ramp = torch.arange(64.0) / 64
    image = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.zeros(64, 64)])
    view = model.views(image.expand(50, 3, 64, 64))[0].reshape(-1, 3, 16, 16)
    seen = view.amax(dim=(2, 3)) - view.amin(dim=(2, 3))  # of the width, in red; height, in green
    share = (seen[:, 0] * augment.STD[0]) * (seen[:, 1] * augment.STD[1]) * (16 / 15) ** 2
    assert 0.18 < share.min() < 0.22 and 0.27 < share.max() < 0.32
    with pytest.raises(InputError, match="--min-crop 0.25 is above --max-crop 0.1"):
        script.Config(max_crop=0.1)


def test_sinkhorn_is_the_papers_three_rounds_of_scaling():
    logits = 3 * torch.randn(12, 5, dtype=torch.float64)
    q = np.exp(logits.numpy())
    for _ in range(3):
        q = q / q.sum(axis=0)
        q = q / q.sum(axis=1, keepdims=True)
    torch.testing.assert_close(dino.sinkhorn(logits), torch.tensor(q))
    padded, counts = torch.cat([logits, 30 * logits[:4]]), torch.arange(16) < 12  # DINOv2's filler
    torch.testing.assert_close(dinov2.sinkhorn(padded, counts.double())[:12], torch.tensor(q))


def test_sinkhorn_keeps_one_prototype_from_winning_every_image():
    model = dino.Model(dino.Config(arch="micro", image_size=16, sinkhorn=True, prototypes=8))
    model(*model.views(torch.rand(16, 3, 16, 16)))
    assert (model.scores / 0.04).softmax(dim=2).mean(dim=(0, 1)).max() > 0.2
    assert model.targets.mean(dim=(0, 1)).tolist() == pytest.approx([1 / 8] * 8, abs=0.01)


def test_dinov2s_linear_head_is_not_swayed_by_the_patches():
    head = dinov2.Head(64, dinov2.Config(linear_head=True))
    tokens = torch.randn(6, 5, 64)
    torch.testing.assert_close(head(tokens)[:, 0], head(tokens[:, 0]))
    torch.testing.assert_close(head(tokens + torch.randn(5, 64)), head(tokens), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", EXTRAS[:2])
def test_a_linear_head_has_one_matrix(method):
    script = importlib.import_module(method)
    projector = script.Model(script.Config(arch="micro", linear_head=True)).projector
    assert [p.shape[1] for p in projector.parameters() if p.ndim == 2] == [64]
