"""VICReg: make two views agree, keep every feature varying, and keep the features uncorrelated.

Where barlow.py standardises the projections and asks one matrix to do it all, this leaves them
as they are, (B, D) for each view, and has a term for each wish:

    invariance    = mean over images and features of (z_a - z_b)^2
    variance(z)   = mean over features of max(0, 1 - std(z_j))
    covariance(z) = sum_{i != j} cov(z_i, z_j)^2 / D
    loss          = 25 invariance + 25 (variance(z_a) + variance(z_b)) / 2
                    + covariance(z_a) + covariance(z_b)

Why it does not collapse: constant features pay the whole variance term, and features that copy
each other pay the covariance term.

Method: Bardes, Ponce and LeCun 2022, "VICReg: Variance-Invariance-Covariance Regularization for
Self-Supervised Learning". It has no recipe for a ViT, so there the optimiser is barlow.py's. With
--arch resnet50 it is the critical-periods paper's, whose views are `--min-crop 0.08 --blur`.

    python extras/vicreg.py --n 4000 --seed 43
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """Added to the shared flags. A ViT trains with AdamW, and a ResNet with LARS."""

    lr: float = flag(None, "the peak learning rate (default: 5e-4; ResNet 0.2)", least=0)
    weight_decay: float = flag(None, "the weight decay (default: 1e-4; ResNet 1e-6)", least=0)
    clip: float = flag(None, "the gradient's largest norm (default: 1; ResNet inf)", least=1e-6)
    projector_width: int = flag(1024, "D, the width of the projector's three layers", least=1)
    invariance_weight: float = flag(25.0, "lambda, the weight of the invariance term", least=0)
    variance_weight: float = flag(25.0, "mu, the weight of the variance term", least=0)
    covariance_weight: float = flag(1.0, "nu, the weight of the covariance term", least=0)
    min_crop: float = flag(0.25, "a view covers at least this share of the image", least=0, most=1)
    blur: bool = flag(False, "blur half of the views, as the paper does at 224 pixels")
    # The following options are ours. They are off by default, and --recipe small uses them.
    max_crop: float = flag(1.0, "a view covers at most this share of the image", least=0, most=1)
    view_size: int | None = flag(None, "a view's side in pixels (default: the image's)", least=1)
    linear_head: bool = flag(False, "make the projector one linear layer")
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.arch == "resnet50":
            self.fill(lr=0.2, weight_decay=1e-6, clip=math.inf)
        self.fill(lr=5e-4, weight_decay=1e-4, clip=1.0)


def variance(z: Tensor) -> Tensor:
    # A hinge on the standard deviation. One on the variance would have no gradient at a collapse.
    return F.relu(1 - (z.var(dim=0) + 1e-4).sqrt()).mean()


def covariance(z: Tensor) -> Tensor:
    z = z - z.mean(dim=0)
    c = z.T @ z / (len(z) - 1)  # (D, D)
    return (c.square().sum() - c.diagonal().square().sum()) / len(c)


def vicreg_loss(z_a: Tensor, z_b: Tensor, cfg: Config) -> Tensor:
    return (
        cfg.invariance_weight * F.mse_loss(z_a, z_b)
        + cfg.variance_weight * (variance(z_a) + variance(z_b)) / 2  # the official code's half
        + cfg.covariance_weight * (covariance(z_a) + covariance(z_b))
    )


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.encoder(cfg)
        width = cfg.projector_width
        if cfg.linear_head:  # then the encoder itself must hold D different features
            self.projector = nn.Sequential(nn.Linear(self.encoder.width, width, bias=False))
        else:
            self.projector = nn.Sequential(  # the paper's expander
                nn.Linear(self.encoder.width, width),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Linear(width, width),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Linear(width, width, bias=False),  # a norm here would make the hinge trivial
            )

    def views(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, S, S) in [0, 1] -> two views, each drawn by the same recipe."""
        cfg = self.cfg

        def view() -> Tensor:
            x = common.random_crop(images, (cfg.min_crop, cfg.max_crop), cfg.view_size)
            x = common.random_flip(x, any_orientation=cfg.any_orientation)
            if cfg.colour:
                x = common.random_jitter(
                    x, p=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2
                )
                x = common.random_grayscale(x, p=0.2)
            if cfg.blur:
                x = common.random_blur(x, p=0.5)
            return common.normalize(x)

        return view(), view()

    def forward(self, view_a: Tensor, view_b: Tensor) -> Tensor:
        y_a, y_b = common.each_view(self.encoder, view_a, view_b)  # the features
        z_a, z_b = self.projector(y_a), self.projector(y_b)  # (B, D); BatchNorm sees one at a time
        with torch.autocast(z_a.device.type, enabled=False):
            return vicreg_loss(z_a.float(), z_b.float(), self.cfg)


class Lars(torch.optim.SGD):
    """SGD with momentum, once each matrix's gradient is scaled to 0.001 of that matrix's norm."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        super().__init__(model.parameters(), lr, momentum=0.9)
        self.decay = weight_decay

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            if weight.ndim > 1:  # biases and gains are neither decayed nor scaled
                gradient = weight.grad.add_(weight, alpha=self.decay)
                norms = torch.stack([weight.norm(), gradient.norm()])
                gradient *= torch.where(norms.min() > 0, 0.001 * norms[0] / norms[1], 1)
        super().step()


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay, decay_all=True)
    if cfg.arch == "resnet50":
        return Lars(model, cfg.lr, cfg.weight_decay)
    return torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 6e-3,
    "batch_size": 100,
    "linear_head": True,
    "projector_width": 64,
    "view_size": 16,
    "min_crop": 0.3,
    "max_crop": 0.7,
}


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.encoder)
    make_views = run.compiled(model.views)

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        run.update()
        run.log(loss=loss, grad_norm=grad_norm)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
