"""I-JEPA: from one part of an image, predict the features of other parts.

A teacher (the paper's target encoder), which is a moving average of the encoder, describes every
patch of the whole image. The encoder sees only some patches, the context. From its tokens, and told
only where a target block lies, a predictor must give the teacher's tokens for that block:

    loss = mean over target blocks, patches and features of smooth_l1(prediction - teacher's answer)

Why it does not collapse: nothing in the loss forbids it. But no gradient reaches the teacher, which
moves slowly, so the encoder cannot profit by making the answers easy. As they move, the loss
says little about quality: watch kNN and the rank.

Method: Assran et al. 2023, "Self-Supervised Learning from Images with a Joint-Embedding Predictive
Architecture". Defaults: Plotnikov 2026, "Reducing Data in Visual AI: I-JEPA". One default is ours,
the mask sampler: to reproduce the thesis, use `--masks official`. Both samplers are in
small_data_ssl/masks.py.

    python ijepa.py --n 16000 --seed 0
"""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """First the thesis' defaults for shared flags, then I-JEPA's own."""

    epochs: int = 300
    batch_size: int = 512
    schedule: str = "cosine"
    start_lr: float = 2e-4
    lr: float = 1e-3
    final_lr: float = 1e-6
    warmup_steps: int | None = None  # the thesis counts its warm-up in epochs
    eval_every: int = 5

    warmup_epochs: int = flag(10, "the epochs of warm-up, unless --warmup-steps is given", least=0)
    weight_decay: float = flag(0.04, "the weight decay at the start of the run", least=0)
    final_weight_decay: float = flag(0.4, "the weight decay at the end of the run", least=0)
    momentum: float = flag(0.996, "the teacher's momentum at the start", least=0, most=1)
    predictor_depth: int = flag(6, "how many blocks the predictor has", least=1)
    predictor_width: int = flag(192, "the width of the predictor's blocks", least=4)
    min_crop: float = flag(0.5, "a view covers at least this share of the image", least=0, most=1)
    jitter: float = flag(
        0.0, "the strength of colour jitter; the thesis tried 0.25", least=0, most=1
    )
    blur: bool = flag(False, "blur half of the views")
    masks: str = flag("even", "use our mask sampler, or the thesis'", choices=("even", "official"))
    contexts: int = flag(1, "how many context blocks each image gets", least=1)
    context_scale: tuple[float, float] = flag(
        (0.5, 0.7), "a context block covers this share of the image", least=0, most=1
    )
    targets: int = flag(2, "how many target blocks each image gets", least=1)
    target_scale: tuple[float, float] = flag(
        (0.1, 0.2), "a target block covers this share of the image", least=0, most=1
    )
    target_aspect: tuple[float, float] = flag((0.85, 1.2), "a target's height / width", least=0.01)
    allow_overlap: bool = flag(False, "leave target patches in the context")
    min_keep: int = flag(4, "a context must have more patches than this", least=0)
    # The following option is ours. It is off by default, and --recipe small uses it.
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")


class Predictor(nn.Module):
    def __init__(self, encoder: common.ViT, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Buffer(common.sincos_positions(encoder.grid, width))
        self.blocks = common.Blocks(width, depth, encoder.heads)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.project = nn.Linear(width, encoder.width)
        common.initialize(self, encoder.xavier)

    def forward(self, tokens: Tensor, context: Tensor, targets: Tensor) -> Tensor:
        """A context's tokens (B, C, D) -> a prediction for each target, (B, targets, T, D)."""
        batch, number, length = targets.shape
        seen = self.embed(tokens) + self.positions[context]
        placeholders = self.mask_token + self.positions[targets.flatten(0, 1)]
        # Each target is a sequence of its own, with its own copy of the context. Order means
        # nothing to attention, so the placeholders go first: theirs are the rows that we want.
        x = torch.cat([placeholders, seen.repeat_interleave(number, dim=0)], dim=1)
        x = self.project(self.norm(self.blocks(x, rows=length)))
        return x.float().unflatten(0, (batch, number))


def mask_sampler(cfg: Config, grid: int) -> nn.Module:
    """It draws patch indices: the contexts (B, contexts, C) and the targets (B, targets, T)."""
    contexts = common.Rectangles(cfg.contexts, cfg.context_scale)
    targets = common.Rectangles(cfg.targets, cfg.target_scale, cfg.target_aspect)
    sampler = common.OfficialMasks if cfg.masks == "official" else common.EvenMasks
    return sampler(grid, contexts, targets, cfg.allow_overlap, cfg.min_keep)


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.vit(cfg, pool="mean", cls_token=False, sincos=True)
        self.predictor = Predictor(self.encoder, cfg.predictor_width, cfg.predictor_depth)
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)
        self.masks = mask_sampler(cfg, self.encoder.grid)

    def views(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Images in [0, 1] -> one view, which both encoders share, and its contexts and targets."""
        x = common.random_crop(images, scale=(self.cfg.min_crop, 1))
        x = common.random_flip(x, any_orientation=self.cfg.any_orientation)
        if self.cfg.colour and (strength := self.cfg.jitter):
            x = common.random_jitter(x, 0.8, *(strength * limit for limit in (0.8, 0.8, 0.8, 0.2)))
            x = common.random_grayscale(x, p=0.2)
        if self.cfg.blur:
            x = common.random_blur(x, p=0.5)
        contexts, targets = self.masks(len(x), x.device)
        return common.normalize(x), contexts, targets

    @torch.no_grad()
    def answers(self, view: Tensor, targets: Tensor) -> Tensor:
        """(B, targets, T, D). The teacher sees the whole image; its output is what gets masked."""
        tokens = self.teacher.tokens(view).float()
        # A second norm, without a gain: the encoder's own could learn to shrink the targets.
        tokens = F.layer_norm(tokens, tokens.shape[-1:])
        return common.take(tokens, targets.flatten(1)).unflatten(1, targets.shape[1:])

    def forward(self, view: Tensor, contexts: Tensor, targets: Tensor) -> Tensor:
        answers = self.answers(view, targets)
        losses = []
        for context in contexts.unbind(dim=1):  # by default there is one
            tokens = self.encoder.tokens(view, keep=context)
            losses.append(F.smooth_l1_loss(self.predictor(tokens, context, targets), answers))
        return torch.stack(losses).mean()


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay)
    return torch.optim.AdamW(common.decay_groups(model, cfg.weight_decay), cfg.lr, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 3e-3,
    "predictor_width": 64,
    "predictor_depth": 3,
    "momentum": 0.99,
    "final_weight_decay": 0.04,
}


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.teacher, warmup_epochs=cfg.warmup_epochs)
    # The official sampler draws until its masks fit. A compiler cannot follow such a loop.
    make_views = model.views if cfg.masks == "official" else run.compiled(model.views)
    start = common.starting_momentum(cfg.momentum, run.total_steps)  # warns if it is too slow

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        decay = common.cosine(cfg.weight_decay, cfg.final_weight_decay, run.progress)
        opt.param_groups[0]["weight_decay"] = decay
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        grad_norm = common.gradient_norm(model)
        run.update()
        momentum = start + (1 - start) * run.progress  # rises in a straight line to 1
        common.ema_update(model.teacher, model.encoder, momentum)
        run.log(loss=loss, grad_norm=grad_norm)
        if run.before_reading:
            run.log(**diagnose(model, *views))
    return run.trained()


@torch.no_grad()
def diagnose(model: Model, view: Tensor, contexts: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The thesis' two measures of the predictor. Both use one mean vector for each image."""
    tokens = model.encoder.tokens(view, keep=contexts[:, 0])
    predicted, answers = (
        model.predictor(tokens, contexts[:, 0], targets),
        model.answers(view, targets),
    )
    means = (z.flatten(1, -2).mean(dim=1).cpu().double() for z in (tokens, predicted, answers))
    x, p, y = (z - z.mean(dim=0) for z in means)
    ridge = x @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)
    return {
        # Positive if the predictor has a lower error than ridge regression.
        "ridge_gap": F.mse_loss(ridge, y) - F.mse_loss(predicted, answers).cpu(),
        # Linear CKA, from 0 to 1: how closely the predictions follow the targets' geometry.
        "cka": (p.T @ y).square().sum() / ((p.T @ p).norm() * (y.T @ y).norm()),
    }


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
