"""DINOv2: DINO for the whole image, the same game for masked patches, and a push to spread out.

Read dino.py first. Here some patches of the student's large crops are replaced by a mask token,
while the teacher sees them all. With H(q, p) = -sum_k q_k log p_k, and q and p as in DINO:

    dino  = mean over pairs of crops of H(teacher's q for a CLS token, student's p for another's)
    ibot  = mean over large crops of the mean, over their masked patches, of H(q, p) for the patch
    koleo = -mean_i log(distance from image i's unit CLS token to its nearest neighbour's)
    loss  = dino + ibot + 0.1 * (koleo of the first large crop + koleo of the second)

Why it does not collapse: centring against sharpening, as in DINO, with one centre for CLS tokens
and one for patches. KoLeo also grows without bound as two images' features meet.

Method: Oquab et al. 2023, "DINOv2: Learning Robust Visual Features without Supervision". It gives
no recipe for this scale, so the sizes and the schedule are dino.py's.

    python extras/dinov2.py --n 4000 --seed 43
"""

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

    prototypes: int = flag(1024, "K prototypes, shared by CLS tokens and patches", least=2)
    head_width: int = flag(512, "the width of the head's hidden layers", least=1)
    small_crops: int = flag(4, "how many crops only the student sees", least=0)
    small_size: int | None = flag(None, "a small crop's side (default: half an image)", least=8)
    blur: bool = flag(False, "blur the crops, as DINO does at 224 pixels")
    min_crop: float = flag(0.25, "a large crop covers at least this share", least=0.05, most=1)
    mask_ratio: tuple[float, float] = flag((0.1, 0.5), "mask this share of a crop", least=0, most=1)
    koleo_weight: float = flag(0.1, "the weight of the KoLeo term", least=0)
    student_temperature: float = flag(0.1, "divides the student's scores", least=1e-3)
    teacher_temperature: float = flag(0.04, "divides the teacher's scores", least=1e-3)
    centre_momentum: float = flag(0.9, "the momentum of the centres", least=0, most=1)
    momentum: float | None = flag(
        None, "the teacher's first momentum (default: 0.992; less in a short run)", least=0, most=1
    )
    frozen_epochs: int = flag(1, "keep the prototypes fixed for this many epochs", least=0)
    drop_path: float = flag(0.1, "the student's rate of stochastic depth", least=0, most=1)
    layer_scale: float = flag(0.0, "where LayerScale starts, such as 1e-5; 0 for none", least=0)
    weight_decay: float = flag(0.04, "the weight decay at the start of the run", least=0)
    final_weight_decay: float = flag(0.4, "the weight decay at the end of the run", least=0)
    clip: float = flag(3.0, "clip the encoder's and the head's gradient to this", least=1e-6)
    # The following options are ours. They are off by default, and --recipe small uses them.
    max_crop: float = flag(1.0, "a large crop covers at most this share", least=0, most=1)
    view_size: int | None = flag(None, "a large crop's side (default: the image's)", least=1)
    linear_head: bool = flag(False, "make the head one linear layer and a BatchNorm")
    sinkhorn: bool = flag(False, "balance the targets by Sinkhorn-Knopp, as its largest models do")
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")


def cross_entropy(targets: Tensor, scores: Tensor, temperature: float) -> Tensor:
    return -(targets * (scores / temperature).log_softmax(dim=-1)).sum(dim=-1)


def dino_loss(scores: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Scores (V, B, K) of all V crops, and the teacher's q (2, B, K) for the first two of them."""
    pairs = [(i, j) for i in range(2) for j in range(len(scores)) if j != i]
    total = sum(cross_entropy(targets[i], scores[j], temperature).mean() for i, j in pairs)
    # With no small crop there are two pairs, but the official code then divides by 3.
    return torch.as_tensor(total) / max(3, len(pairs))


def ibot_loss(scores: Tensor, targets: Tensor, is_masked: Tensor, temperature: float) -> Tensor:
    """(2 B, M, K) twice, and which of the M slots hold a masked patch. An unmasked crop adds 0."""
    losses = cross_entropy(targets, scores, temperature) * is_masked
    return (losses.sum(dim=1) / is_masked.sum(dim=1).clamp(min=1)).mean()


def koleo_loss(features: Tensor) -> Tensor:
    """(B, D) of one crop. With both, an image's other view would be the neighbour to push away."""
    x = F.normalize(features, dim=1, eps=1e-8)
    nearest = (x @ x.T - 3 * torch.eye(len(x), device=x.device)).argmax(dim=1)
    return -(F.pairwise_distance(x, x[nearest], eps=1e-8) + 1e-8).log().mean()


def sinkhorn(logits: Tensor, counts: Tensor) -> Tensor:
    """As dino.py's, but only rows whose `counts` (R,) is 1 add to a prototype's load."""
    for _ in range(3):
        load = (logits - 1e4 * (1 - counts[:, None])).logsumexp(dim=0)
        logits = (logits - load).log_softmax(dim=1)
    return logits.exp()


class Head(nn.Module):
    """Tokens (..., D) -> scores (..., K): DINO's cosines, but here each prototype learns a gain."""

    def __init__(self, width: int, cfg: Config) -> None:
        super().__init__()
        widths = [width, 256] if cfg.linear_head else [width, cfg.head_width, cfg.head_width, 256]
        layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.GELU())]
        self.mlp = nn.Sequential(*layers[:-1])
        self.standardises = cfg.linear_head
        common.initialize(self.mlp)
        self.prototypes = nn.Linear(256, cfg.prototypes, bias=False)
        self.gains = nn.Parameter(torch.ones(cfg.prototypes))

    def forward(self, tokens: Tensor) -> Tensor:
        z = self.mlp(tokens)
        if self.standardises:  # each place by itself, or the patches would set the CLS tokens' mean
            z = F.batch_norm(z.flatten(1), None, None, training=True).view_as(z)
        with torch.autocast(z.device.type, enabled=False):
            prototypes = F.normalize(self.prototypes.weight, dim=1) * self.gains[:, None]
            return F.normalize(z.float(), dim=-1) @ prototypes.T


class Network(nn.Module):
    """The student or the teacher."""

    def __init__(self, cfg: Config, drop_path: float) -> None:
        super().__init__()
        self.encoder = common.vit(cfg, drop_path=drop_path, layer_scale=cfg.layer_scale)
        self.encoder.patch_embed.proj.reset_parameters()  # torch's default, as in DINO
        self.mask_token = nn.Parameter(torch.zeros(self.encoder.width))
        self.head = Head(self.encoder.width, cfg)

    def forward(self, crops: Tensor, mask: Tensor | None = None) -> Tensor:
        """Crops (R, 3, S, S) -> tokens (R, 1 + N, D). Unlike MAE's, a masked patch has one."""
        encoder = self.encoder
        patches = encoder.patch_embed(crops)
        if mask is not None:  # before the positions are added, so that it knows where it is
            patches = torch.where(mask[..., None], self.mask_token, patches)
        return encoder.norm(encoder.blocks(encoder.sequence(patches)))


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.student = Network(cfg, cfg.drop_path)
        self.teacher = Network(cfg, drop_path=0).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.centres = nn.Buffer(torch.zeros(2, cfg.prototypes))  # of CLS tokens, and of patches
        self.grid = (cfg.view_size or cfg.image_size) // self.student.encoder.patch_size
        self.slots = max(1, int(self.grid**2 * max(cfg.mask_ratio)))  # M

    def views(self, images: Tensor) -> tuple[Tensor, ...]:
        """Images in [0, 1] -> two large crops (2, B, 3, S, S), their masks, then any small ones."""
        cfg = self.cfg

        def view(low: float, high: float, size: int, blur: float, solarize: float = 0) -> Tensor:
            x = common.random_crop(images, (low, high), size)
            x = common.random_flip(x, any_orientation=cfg.any_orientation)
            if cfg.colour:  # the jitter is of brightness, contrast, saturation and hue
                x = common.random_grayscale(common.random_jitter(x, 0.8, 0.4, 0.4, 0.2, 0.1), p=0.2)
            if cfg.blur:
                x = common.random_blur(x, p=blur)
            if cfg.colour:
                x = common.random_solarize(x, p=solarize)
            return common.normalize(x)

        size, small_size = cfg.view_size or cfg.image_size, cfg.small_size or cfg.image_size // 2
        large = [view(cfg.min_crop, cfg.max_crop, size, *p) for p in ((1, 0), (0.1, 0.2))]
        small = [view(0.05, cfg.min_crop, small_size, blur=0.5) for _ in range(cfg.small_crops)]
        mask = common.block_masks(2 * len(images), self.grid, cfg.mask_ratio, images.device)
        return torch.stack(large), mask, *([torch.stack(small)] if small else [])

    def forward(self, large: Tensor, mask: Tensor, *small: Tensor) -> Tensor:
        cfg, batch = self.cfg, large.shape[1]
        # The head is costly, so it sees M slots of each crop: its masked patches, then filler.
        is_masked, slots = (x[:, : self.slots] for x in mask.float().sort(dim=1, descending=True))

        def cls_and_slots(tokens: Tensor) -> Tensor:
            return torch.cat([tokens[:, :1], common.take(tokens[:, 1:], slots)], dim=1)

        with torch.no_grad():  # the teacher sees the same crops, unmasked
            scores = self.teacher.head(cls_and_slots(self.teacher(large.flatten(0, 1))))
            cls, patches = scores[:, 0], scores[:, 1:]
            tau = cfg.teacher_temperature
            if cfg.sinkhorn:
                self.targets = sinkhorn(cls / tau, torch.ones_like(cls[:, 0]))
                patch_targets = sinkhorn(patches.flatten(0, 1) / tau, is_masked.flatten())
                patch_targets = patch_targets.view_as(patches)
            else:
                self.targets = ((cls - self.centres[0]) / tau).softmax(dim=1)
                patch_targets = ((patches - self.centres[1]) / tau).softmax(dim=2)
            masked_sum = (patches * is_masked[..., None]).sum(dim=(0, 1))
            # Kept for the loop, which moves the centres after the update.
            self.means = torch.stack([cls.mean(dim=0), masked_sum / is_masked.sum().clamp(min=1)])

        tokens = self.student(large.flatten(0, 1), mask)
        scores = self.student.head(cls_and_slots(tokens))
        others = [self.student.head(self.student.encoder(crops.flatten(0, 1))) for crops in small]
        cls_scores = torch.cat([scores[:, 0], *others]).unflatten(0, (-1, batch))
        with torch.autocast(tokens.device.type, enabled=False):
            tau = cfg.student_temperature
            dino = dino_loss(cls_scores, self.targets.unflatten(0, (2, batch)), tau)
            ibot = ibot_loss(scores[:, 1:], patch_targets, is_masked, tau)
            koleo_a, koleo_b = (koleo_loss(x) for x in tokens[:, 0].float().chunk(2))
        return dino + ibot + cfg.koleo_weight * (koleo_a + koleo_b)


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay)
    return torch.optim.AdamW(common.decay_groups(model, cfg.weight_decay), cfg.lr, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 6e-3,
    "batch_size": 100,
    "linear_head": True,
    "prototypes": 512,
    "sinkhorn": True,
    "teacher_temperature": 0.015,
    "momentum": 0.8,
    "drop_path": 0.0,
    "final_weight_decay": 0.04,
    "small_crops": 0,
    "view_size": 16,
    "min_crop": 0.3,
    "max_crop": 0.7,
}


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.teacher.encoder)
    make_views = run.compiled(model.views)
    momentum = common.starting_momentum(cfg.momentum, run.total_steps, usual=0.992)
    student, head = model.student, model.student.head
    parts = [student.mask_token, *student.encoder.parameters()], [*head.parameters()]

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        decay = common.cosine(cfg.weight_decay, cfg.final_weight_decay, run.progress)
        opt.param_groups[0]["weight_decay"] = decay
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        norms = torch.stack([nn.utils.clip_grad_norm_(part, cfg.clip) for part in parts])
        if run.epoch < cfg.frozen_epochs:
            head.prototypes.weight.grad = head.gains.grad = None
        run.update()
        common.ema_update(model.teacher, student, common.cosine(momentum, 1, run.progress))
        model.centres.lerp_(model.means, 1 - cfg.centre_momentum)
        entropy = -torch.xlogy(model.targets, model.targets).sum(dim=1).mean()
        run.log(loss=loss, grad_norm=norms.norm(), teacher_entropy=entropy)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
