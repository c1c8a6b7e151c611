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
the mask sampler: to reproduce the thesis, use `--masks official`. Both are below the loop.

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

    warmup_epochs: int = flag(10, "warm up for this long, unless --warmup-steps is given", least=0)
    weight_decay: float = flag(0.04, "how fast matrices decay at the start", least=0)
    final_weight_decay: float = flag(0.4, "how fast matrices decay at the end", least=0)
    momentum: float = flag(0.996, "the teacher's momentum at the start", least=0, most=1)
    predictor_depth: int = flag(6, "the predictor's blocks; the thesis' bottleneck has 1", least=1)
    predictor_width: int = flag(192, "the width of the predictor's blocks", least=4)
    min_crop: float = flag(0.5, "a view shows at least this share of the image", least=0, most=1)
    jitter: float = flag(0.0, "how much colours vary; the thesis tried 0.25", least=0, most=1)
    blur: bool = flag(False, "blur half of the views")
    masks: str = flag("even", "use our mask sampler, or the thesis'", choices=("even", "official"))
    contexts: int = flag(1, "context blocks for each image", least=1)
    context_scale: tuple[float, float] = flag(
        (0.5, 0.7), "a context block covers this share of the image", least=0, most=1
    )
    targets: int = flag(2, "target blocks for each image", least=1)
    target_scale: tuple[float, float] = flag(
        (0.1, 0.2), "a target block covers this share of the image", least=0, most=1
    )
    target_aspect: tuple[float, float] = flag((0.85, 1.2), "a target's height / width", least=0.01)
    allow_overlap: bool = flag(False, "leave target patches in the context")
    min_keep: int = flag(4, "a context, or an official target, has more patches than this", least=0)
    # Ours, and off by default. The small recipe below uses it.
    muon: bool = flag(False, "train the blocks' matrices with Muon, and not with AdamW")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.masks == "official":  # its shapes change with every batch
            self.compile = "off"


SMALL_RECIPE = common.SMALL_RECIPE | {  # --recipe small: ours, for a CPU
    "muon": True,
    "lr": 3e-3,
    "predictor_width": 64,
    "predictor_depth": 3,
    "momentum": 0.99,
    "final_weight_decay": 0.04,
}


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


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.vit(cfg, pool="mean", cls_token=False, sincos=True)
        self.predictor = Predictor(self.encoder, cfg.predictor_width, cfg.predictor_depth)
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)
        sampler = OfficialMasks if cfg.masks == "official" else EvenMasks
        self.masks = sampler(cfg, self.encoder.grid)

    def views(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Images in [0, 1] -> one view, which both encoders share, and its contexts and targets."""
        x = common.random_crop(images, scale=(self.cfg.min_crop, 1))
        x = common.random_flip(x, any_orientation=self.cfg.any_orientation)
        if self.cfg.colour and (strength := self.cfg.jitter):
            x = common.random_jitter(x, 0.8, *(strength * limit for limit in (0.8, 0.8, 0.8, 0.2)))
            x = common.random_grayscale(x, p=0.2)
        if self.cfg.blur:
            x = common.random_blur(x, p=0.5)
        contexts, targets = self.masks(len(x))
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


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.teacher, warmup_epochs=cfg.warmup_epochs)
    make_views = run.compiled(model.views)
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
    """The thesis' two questions about the predictor, asked of one mean vector for each image."""
    tokens = model.encoder.tokens(view, keep=contexts[:, 0])
    predicted, answers = (
        model.predictor(tokens, contexts[:, 0], targets),
        model.answers(view, targets),
    )
    means = (z.flatten(1, -2).mean(dim=1).cpu().double() for z in (tokens, predicted, answers))
    x, p, y = (z - z.mean(dim=0) for z in means)
    ridge = x @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)
    return {
        # Is its own error, on the tokens, under a linear map's on the means? Then this is positive.
        "ridge_gap": F.mse_loss(ridge, y) - F.mse_loss(predicted, answers).cpu(),
        # Do its predictions have the targets' geometry? Linear CKA runs from 0 to 1.
        "cka": (p.T @ y).square().sum() / ((p.T @ p).norm() * (y.T @ y).norm()),
    }


# Two samplers. Each draws patch indices: contexts (B, contexts, C) and targets (B, targets, T).


def block_sizes(
    grid: int, span: int, scale: tuple[float, float], aspect: tuple[float, float] = (1, 1)
) -> Tensor:
    """1000 equally likely pairs of height and width. One number sets both area and aspect."""
    area = (grid**2 * torch.linspace(*scale, 1000)).floor()
    ratio = torch.linspace(*aspect, 1000)
    sides = torch.stack([area * ratio, area / ratio], dim=1).sqrt().round().long()
    return nn.Buffer(sides.clamp(max=span), persistent=False)


def random_blocks(sizes: Tensor, batch: int, number: int, grid: int, span: int) -> Tensor:
    """(B, number, N) booleans: rectangles at random, in the first `span` rows and columns."""
    device = sizes.device
    size = sizes[torch.randint(len(sizes), (batch,), device=device)][:, None, :, None]  # per image
    start = (torch.rand(batch, number, 2, 1, device=device) * (span - size + 1)).long()
    line = torch.arange(grid, device=device)
    rows, columns = ((line >= start) & (line < start + size)).unbind(dim=2)
    return (rows[..., :, None] & columns[..., None, :]).flatten(2)


def require(what: str, patches: int, more_than: int) -> None:
    if patches <= more_than:
        problem = f"{what} can have as few as {max(0, patches)} patches"
        raise common.InputError(f"with these masks {problem}, and needs over {more_than}")


class EvenMasks(nn.Module):
    """Ours. It has the official block sizes, but reaches every patch and cuts contexts at random.

    C and T are the same in every step, so nothing waits for the device. To that end a context with
    too few patches borrows some from outside its block, and a small target repeats some of its own.
    """

    def __init__(self, cfg: Config, grid: int) -> None:
        super().__init__()
        self.cfg, self.grid = cfg, grid
        self.target_sizes = block_sizes(grid, grid, cfg.target_scale, cfg.target_aspect)
        self.context_sizes = block_sizes(grid, grid, cfg.context_scale)
        target_area, context_area = self.target_sizes.prod(dim=1), self.context_sizes.prod(dim=1)
        self.holes = 0 if cfg.allow_overlap else cfg.targets  # targets cut out of each context
        # T is the largest target, and C the official sampler's average, or what fits.
        self.target_length = int(target_area.max())
        average = round(float((context_area - self.holes * target_area).float().mean()))
        room = grid**2 - self.holes * self.target_length
        self.context_length = min(room, max(average, cfg.min_keep + 1))
        require("a target", int(target_area.min()), 0)
        require("a context block", int(context_area.min()), cfg.min_keep)
        require("the image outside the targets", room, cfg.min_keep)

    def forward(self, batch: int) -> tuple[Tensor, Tensor]:
        def ranked(priority: Tensor) -> Tensor:  # highest first; equals in random order
            return (priority + torch.rand_like(priority) / 2).argsort(dim=2, descending=True)

        cfg, grid = self.cfg, self.grid
        in_target = random_blocks(self.target_sizes, batch, cfg.targets, grid, span=grid)
        in_context = random_blocks(self.context_sizes, batch, cfg.contexts, grid, span=grid)
        in_hole = in_target[:, : self.holes].any(dim=1, keepdim=True)
        contexts = ranked(in_context.float() - 2 * in_hole)[..., : self.context_length]
        slots = torch.arange(self.target_length, device=in_target.device)
        slots = slots % in_target.sum(dim=2, keepdim=True)  # 9 patches in 12: 0, ..., 8, 0, 1, 2
        return contexts, ranked(in_target.float()).gather(2, slots)


class OfficialMasks(nn.Module):
    """The official code's, with its faults. It places blocks one short of the edge, so on an 8 x 8
    grid it never uses the last row or column: 15 of the 64 patches. It then cuts each context to
    the batch's shortest by keeping the first patches, which favours the top rows.
    """

    def __init__(self, cfg: Config, grid: int) -> None:
        super().__init__()
        self.cfg, self.grid = cfg, grid
        self.target_sizes = block_sizes(grid, grid - 1, cfg.target_scale, cfg.target_aspect)
        self.context_sizes = block_sizes(grid, grid - 1, cfg.context_scale)
        # With smaller blocks, the official code would draw again for ever.
        require("a target", int(self.target_sizes.prod(dim=1).min()), cfg.min_keep)
        require("a context block", int(self.context_sizes.prod(dim=1).min()), cfg.min_keep)

    def forward(self, batch: int) -> tuple[Tensor, Tensor]:
        def first_patches(masks: Tensor) -> Tensor:  # as many as the batch's smallest mask has
            return (~masks).byte().argsort(dim=2, stable=True)[..., : int(masks.sum(dim=2).min())]

        cfg, grid = self.cfg, self.grid
        target_size = self.target_sizes[torch.randint(1000, (1,))]  # one for the whole batch
        context_size = self.context_sizes[torch.randint(1000, (1,))]
        in_target = random_blocks(target_size, batch, cfg.targets, grid, span=grid - 1)
        in_context = in_target.new_zeros(batch, cfg.contexts, grid**2)
        holes = 0 if cfg.allow_overlap else cfg.targets
        failures = 0  # after every 20, one more target may stay in the context
        while (too_short := in_context.sum(dim=2, keepdim=True) <= cfg.min_keep).any():
            in_hole = in_target[:, : max(0, holes - failures // 20)].any(dim=1, keepdim=True)
            redrawn = random_blocks(context_size, batch, cfg.contexts, grid, span=grid - 1)
            in_context = torch.where(too_short, redrawn & ~in_hole, in_context)
            failures += 1
        return first_patches(in_context), first_patches(in_target)


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
