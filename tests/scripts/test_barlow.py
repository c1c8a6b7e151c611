"""barlow.py against the paper's equation, lightly, and the thesis' settings."""

import pytest
import torch
from helpers import assert_same_loss
from torch.testing import assert_close

import barlow
import common


def literal_loss(z_a, z_b, weight):
    """Equations 1 and 2 of the thesis, on centred columns, one term at a time."""
    batch, width = z_a.shape
    z_a, z_b = z_a - z_a.mean(0), z_b - z_b.mean(0)
    loss = 0
    for i in range(width):
        for j in range(width):
            product = sum(z_a[b, i] * z_b[b, j] for b in range(batch))
            norm_a = sum(z_a[b, i] ** 2 + 1e-5 for b in range(batch)) ** 0.5
            norm_b = sum(z_b[b, j] ** 2 + 1e-5 for b in range(batch)) ** 0.5
            c = product / (norm_a * norm_b)
            loss += (1 - c) ** 2 if i == j else weight * c**2
    return loss


def assert_same_loss_and_gradient(theirs):
    z_a = (3 * torch.randn(7, 5).double() + 1).requires_grad_()
    z_b = (0.2 * z_a.detach() + torch.randn(7, 5) - 2).requires_grad_()  # another mean and scale
    assert_same_loss(barlow.barlow_loss(z_a, z_b, 0.01), theirs(z_a, z_b), (z_a, z_b))


def test_loss_equals_the_equation():
    assert_same_loss_and_gradient(lambda a, b: literal_loss(a, b, 0.01))


def test_loss_equals_lightly():
    assert_same_loss_and_gradient(pytest.importorskip("lightly.loss").BarlowTwinsLoss(0.01))


def test_identical_views_do_not_reach_zero_and_collapse_costs_most():
    z = torch.randn(250, 1024)
    assert 31 < barlow.barlow_loss(z, z, 0.01) < 45  # C has rank 249 at most
    assert barlow.barlow_loss(torch.ones(250, 1024), torch.ones(250, 1024), 0.01) == 1024


def test_model_equals_lightlys_head_and_loss_with_one_pass_per_view():
    loss = pytest.importorskip("lightly.loss").BarlowTwinsLoss(0.01)
    head = pytest.importorskip("lightly.models.modules").BarlowTwinsProjectionHead(64, 1024, 1024)
    model = barlow.Model(barlow.Config(arch="micro", image_size=16))
    head.layers.load_state_dict(model.projector.state_dict())
    a, b = model.views(torch.rand(12, 3, 16, 16))
    assert_close(
        model(a, b), loss(head(model.encoder(a)), head(model.encoder(b))), rtol=1e-4, atol=0
    )


def test_loss_stays_in_fp32_under_autocast():
    model = barlow.Model(barlow.Config(arch="micro", image_size=16, projector_width=32))
    views, projections = model.views(torch.rand(8, 3, 16, 16)), []
    model.projector.register_forward_hook(lambda _, __, z: projections.append(z))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(*views)
    assert projections[0].dtype == torch.bfloat16
    assert loss == barlow.barlow_loss(*(z.float() for z in projections), 0.01)


def test_defaults_are_the_thesis():
    thesis = {"lr": 5e-4, "weight_decay": 1e-4, "clip": 1, "batch_size": 250, "epochs": 1000}
    thesis |= {"redundancy_weight": 0.01, "projector_width": 1024, "min_crop": 0.25}
    thesis |= {"schedule": "wsd", "warmup_steps": 500, "min_cooldown_steps": 500, "eval_every": 4}
    assert vars(common.parse(barlow.Config, [])).items() >= thesis.items()


def test_views_have_the_statistics_of_lightlys_pillow_pipeline():
    byol = pytest.importorskip("lightly.transforms.byol_transform")
    from torchvision.transforms.functional import to_pil_image

    ramp = torch.linspace(0.1, 0.95, 16)
    image = torch.stack(
        [ramp.expand(16, 16), ramp[:, None].expand(16, 16), torch.full((16, 16), 0.7)]
    )
    options = {"input_size": 16, "min_scale": 0.25, "gaussian_blur": 0}
    pipelines = byol.BYOLView1Transform(**options), byol.BYOLView2Transform(**options)
    model = barlow.Model(barlow.Config(arch="micro", image_size=16))
    for ours, pipeline in zip(model.views(image.repeat(4000, 1, 1, 1)), pipelines, strict=True):
        theirs = torch.stack([pipeline(to_pil_image(image)) for _ in range(1000)])
        assert_close(ours.mean(0), theirs.mean(0), atol=0.14, rtol=0)  # for each pixel
        assert_close(ours.std(0), theirs.std(0), atol=0.09, rtol=0)
