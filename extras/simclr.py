"""SimCLR: among all other views in the batch, pick out the one of the same image.

Two views of each of B images go through the same encoder and projector, which gives 2 B vectors z
of unit length. Each is an anchor i, with a partner i' and 2 B - 2 negatives:

    loss = (1 / B) * sum_i -log( exp(z_i . z_i' / tau) / sum_{j != i} exp(z_i . z_j / tau) )

Why it does not collapse: the negatives. If all views looked alike, the loss would stay at
2 log(2 B - 1). Unlike moco.py there is no teacher, and the gradient flows through both views.

Method: Chen et al. 2020, "A Simple Framework for Contrastive Learning of Visual Representations".
It has no recipe for a ViT, so there the optimiser is barlow.py's and the temperature is ours. With
--arch resnet50 both are the critical-periods paper's, whose views are `--min-crop 0.08 --blur`.

    python extras/simclr.py --n 4000 --seed 43
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """Added to the shared flags. A ViT trains with AdamW, and a ResNet with SGD."""

    lr: float = flag(None, "the peak learning rate (default: 5e-4; ResNet 0.3)", least=0)
    temperature: float = flag(None, "divides the cosines (default: 0.2; ResNet 0.1)", least=1e-3)
    clip: float = flag(None, "the gradient's largest norm (default: 1; ResNet inf)", least=1e-6)
    weight_decay: float = flag(1e-4, "the weight decay; a ResNet's biases have none", least=0)
    output_width: int = flag(128, "D, the width of z", least=1)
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
            self.fill(lr=0.3, temperature=0.1, clip=math.inf)
        self.fill(lr=5e-4, temperature=0.2, clip=1.0)


def simclr_loss(z: Tensor, temperature: float) -> Tensor:
    """z is (2 B, D): the first view of every image, then the second."""
    z, rows = F.normalize(z, dim=1), torch.arange(len(z), device=z.device)
    logits = (z @ z.T / temperature).masked_fill(rows[:, None] == rows, -math.inf)  # not itself
    partners = (rows + len(z) // 2) % len(z)
    return 2 * F.cross_entropy(logits, partners)  # the official code adds the two views' means


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.encoder(cfg)
        width, last_norm = self.encoder.width, nn.BatchNorm1d(cfg.output_width)
        last_norm.bias.requires_grad_(False)  # a gain, but no shift
        if cfg.linear_head:
            linear = nn.Linear(width, cfg.output_width, bias=False)
            self.projector = nn.Sequential(linear, last_norm)
        else:
            self.projector = nn.Sequential(
                nn.Linear(width, width, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Linear(width, width, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Linear(width, cfg.output_width, bias=False),
                last_norm,
            )
        for weight in self.projector[::3].parameters():  # those of the Linears
            nn.init.normal_(weight, std=0.01)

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
        z = self.projector(self.encoder(torch.cat([view_a, view_b])))  # BatchNorm sees both views
        with torch.autocast(z.device.type, enabled=False):
            return simclr_loss(z.float(), self.cfg.temperature)


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay, decay_all=True)
    if cfg.arch == "resnet50":
        return torch.optim.SGD(common.decay_groups(model, cfg.weight_decay), cfg.lr, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 6e-3,
    "batch_size": 100,
    "linear_head": True,
    "output_width": 64,
    "temperature": 0.1,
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
