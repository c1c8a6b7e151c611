"""MoCo v3: among all images of the batch, pick out the other view of this one.

A student turns one view into a query q. A teacher, which is a moving average of the student, turns
the other view of every image into a key k. Both have unit length, and the loss is that of a
classifier whose classes are the batch's images:

    l(q, k) = 2 tau * mean_i -log( exp(q_i . k_i / tau) / sum_j exp(q_i . k_j / tau) )
    loss    = l(q_a, k_b) + l(q_b, k_a)

Why it does not collapse: the other images' keys are negatives. If all images looked alike, the
classifier could only guess, and the loss would stay at 4 tau log B.

Method: Chen, Xie and He 2021, "An Empirical Study of Training Self-Supervised Vision
Transformers". It gives no recipe for this scale, so the head sizes and the schedule are ours.

    python moco.py --n 4000 --seed 43
"""

import copy
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """Beside the shared flags, which default to 1000 epochs, batch 250 and WSD at lr 5e-4."""

    temperature: float = flag(0.2, "tau, which divides the cosine similarities", least=1e-3)
    momentum: float | None = flag(
        None, "the teacher's first momentum (default: 0.99; less in a short run)", least=0, most=1
    )
    head_width: int = flag(1024, "the width of the two heads' hidden layers", least=1)
    output_width: int = flag(256, "D, the width of queries and keys", least=1)
    min_crop: float = flag(0.25, "a view covers at least this share of the image", least=0, most=1)
    weight_decay: float = flag(0.1, "the weight decay of every parameter", least=0)
    # The following options are ours. They are off by default, and --recipe small uses them.
    max_crop: float = flag(1.0, "a view covers at most this share of the image", least=0, most=1)
    view_size: int | None = flag(None, "a view's side in pixels (default: the image's)", least=1)
    linear_head: bool = flag(False, "give the projector and the predictor no hidden layers")
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")


def contrastive_loss(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Both are (B, D), and row i of each comes from image i."""
    logits = F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T / temperature  # (B, B)
    own_key = torch.arange(len(logits), device=logits.device)
    return 2 * temperature * F.cross_entropy(logits, own_key)  # 2 tau undoes 1 / tau's gradient


def head(*widths: int) -> nn.Sequential:
    """Linear, BatchNorm and ReLU. The last layer ends at a BatchNorm without gain or shift."""
    layers: list[nn.Module] = []
    for i, (a, b) in enumerate(pairwise(widths), start=2):
        # Heads only ever run on a training batch, so they need no running statistics.
        norm = nn.BatchNorm1d(b, affine=i < len(widths), track_running_stats=False)
        layers += [nn.Linear(a, b, bias=False), norm, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def stabilize(vit: common.ViT) -> None:
    """The paper's way to start a ViT."""
    for name, weight in vit.named_parameters():
        if name.endswith("qkv.weight"):  # Xavier for Q, K and V as three matrices, not one
            for matrix in weight.detach().chunk(3):
                nn.init.xavier_uniform_(matrix)
        elif name == "cls_token":
            nn.init.normal_(weight, std=1e-6)
    # The paper traced dips in accuracy to spikes in this layer's gradient, so it stays random.
    vit.patch_embed.requires_grad_(False)


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.encoder(cfg, sincos=True, xavier=True)
        if isinstance(self.encoder, common.ViT):
            stabilize(self.encoder)
        hidden = [] if cfg.linear_head else [cfg.head_width]
        self.projector = head(self.encoder.width, *hidden, *hidden, cfg.output_width)
        self.predictor = head(cfg.output_width, *hidden, cfg.output_width)  # student only
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    @property
    def student(self) -> nn.Sequential:
        return nn.Sequential(self.encoder, self.projector)

    def views(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, S, S) in [0, 1] -> two views, the same as barlow.py's."""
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
        z_a, z_b = (self.projector(y) for y in common.each_view(self.encoder, view_a, view_b))
        q_a, q_b = self.predictor(z_a).float(), self.predictor(z_b).float()
        with torch.no_grad():
            encoder, projector = self.teacher
            k_a, k_b = (projector(y).float() for y in common.each_view(encoder, view_a, view_b))
        with torch.autocast(q_a.device.type, enabled=False):
            tau = self.cfg.temperature
            return contrastive_loss(q_a, k_b, tau) + contrastive_loss(q_b, k_a, tau)


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay, decay_all=True)
    return torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 3e-3,
    "weight_decay": 0.03,
    "batch_size": 100,
    "linear_head": True,
    "output_width": 64,
    "temperature": 0.1,
    "momentum": 0.95,
    "view_size": 16,
    "min_crop": 0.4,
    "max_crop": 0.8,
}


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.encoder)  # not the teacher
    make_views = run.compiled(model.views)
    momentum = common.starting_momentum(cfg.momentum, run.total_steps, usual=0.99)

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        grad_norm = common.gradient_norm(model)
        run.update()
        common.ema_update(model.teacher, model.student, common.cosine(momentum, 1, run.progress))
        run.log(loss=loss, grad_norm=grad_norm)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
