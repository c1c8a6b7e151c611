"""Barlow Twins: make two views agree, feature by feature, and make the features differ.

Two random views of each image go through the same encoder and projector. Over the batch, we
correlate every feature of one view with every feature of the other, and ask that this matrix C be
the identity:

    loss = sum_i (1 - C_ii)^2  +  lambda * sum_i sum_{j != i} C_ij^2
           invariance             redundancy reduction

Why it does not collapse: a constant feature correlates with nothing, so it fails the first term,
and features that copy each other fail the second. No negatives, teacher or stop-gradient is needed.
If D >= B, the loss cannot reach 0: with B images, C has rank below B, and the identity has rank D.

Method: Zbontar et al. 2021, "Barlow Twins: Self-Supervised Learning via Redundancy Reduction".
Defaults: Olerinskiy 2026, "How Does the Downstream Accuracy of Barlow Twins Scale with
Pre-training Set Size?".

    python barlow.py --n 4000 --seed 43
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """Beside the shared flags, which default to 1000 epochs, batch 250 and WSD at lr 5e-4."""

    projector_width: int = flag(1024, "D, the width of the projector's layers", least=1)
    redundancy_weight: float = flag(0.01, "lambda, the weight of the off-diagonal term", least=0)
    min_crop: float = flag(0.25, "a view covers at least this share of the image", least=0, most=1)
    weight_decay: float = flag(1e-4, "the weight decay of every parameter", least=0)
    clip: float = flag(1.0, "clip the gradient to this norm (inf turns clipping off)", least=1e-6)
    # The following options are ours. They are off by default, and --recipe small uses them.
    max_crop: float = flag(1.0, "a view covers at most this share of the image", least=0, most=1)
    view_size: int | None = flag(None, "a view's side in pixels (default: the image's)", least=1)
    linear_head: bool = flag(False, "make the projector one linear layer")
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")


def cross_correlation(z_a: Tensor, z_b: Tensor) -> Tensor:
    """Two views' projections, each (B, D) -> C, (D, D), with entries in [-1, 1]."""
    # Each view is standardised on its own, over the batch. The variance divides by B, as the
    # product below does: dividing by B - 1 would keep C_ii from ever reaching 1.
    z_a, z_b = ((z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt() for z in (z_a, z_b))
    return z_a.T @ z_b / len(z_a)


def barlow_loss(z_a: Tensor, z_b: Tensor, redundancy_weight: float) -> Tensor:
    c = cross_correlation(z_a, z_b)
    invariance = (1 - c.diagonal()).square().sum()
    redundancy = c.square().sum() - c.diagonal().square().sum()
    return invariance + redundancy_weight * redundancy


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.encoder(cfg)  # ViT-Tiny/8, unless --arch says otherwise
        # Only the loss sees the projector. It is thrown away, and the encoder is what we evaluate.
        width = cfg.projector_width
        if cfg.linear_head:  # then the encoder itself must hold D different features
            self.projector = nn.Sequential(nn.Linear(self.encoder.width, width))
        else:
            self.projector = nn.Sequential(
                nn.Linear(self.encoder.width, width, bias=False),  # BatchNorm would cancel a bias
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Linear(width, width, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Linear(width, width),
            )

    def views(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, S, S) in [0, 1] -> two views. The encoder learns to ignore what varies.

        This is BYOL's recipe, fitted to 64 pixels: larger crops, and no blur.
        """
        cfg = self.cfg

        def view(solarize: float) -> Tensor:
            x = common.random_crop(images, (cfg.min_crop, cfg.max_crop), cfg.view_size)
            x = common.random_flip(x, any_orientation=cfg.any_orientation)
            if cfg.colour:
                x = common.random_jitter(
                    x, p=0.8, brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1
                )
                x = common.random_grayscale(x, p=0.2)
                x = common.random_solarize(x, p=solarize)
            return common.normalize(x)

        return view(solarize=0.0), view(solarize=0.2)

    def forward(self, view_a: Tensor, view_b: Tensor) -> Tensor:
        y_a, y_b = common.each_view(self.encoder, view_a, view_b)  # the features
        z_a, z_b = self.projector(y_a), self.projector(y_b)  # (B, D); BatchNorm sees one at a time
        with torch.autocast(z_a.device.type, enabled=False):  # a million squares want fp32
            return barlow_loss(z_a.float(), z_b.float(), self.cfg.redundancy_weight)


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay, decay_all=True)
    return torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 3e-3,
    "batch_size": 125,
    "linear_head": True,
    "projector_width": 64,
    "redundancy_weight": 0.1,
    "view_size": 16,
    "min_crop": 0.4,
    "max_crop": 0.8,
}


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.encoder)
    make_views = run.compiled(model.views)

    # One pass of this loop is one step. Between steps, `run` sets the lr, monitors and saves. To
    # resume, or to rewind to the best epoch, it reloads model and opt: keep all state in those two.
    for images in run:
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)  # loss.backward(), with loss scaling if the precision is fp16
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        run.update()  # opt.step(), likewise
        run.log(loss=loss, grad_norm=grad_norm)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
