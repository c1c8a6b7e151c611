"""DINO: from any crop, predict how a teacher sorts the whole image into K unnamed classes.

The teacher is a moving average of the student. It sees two large crops, and the student sees those
and several small ones. Both score each crop against K learned prototypes:

    q_i  = softmax((teacher(crop_i) - centre) / tau_teacher)
    p_j  = softmax(student(crop_j) / tau_student)
    loss = mean over images, and over pairs of crops with j != i, of -sum_k q_ik log p_jk

Why it does not collapse: two forces balance. Subtracting the centre, a running mean of the
teacher's scores, keeps one prototype from winning every image, but alone it would flatten q. The
teacher's low temperature sharpens q, but alone it would let one prototype win. log.csv shows both:
`teacher_entropy` reaches log K in the first collapse, and `usage_entropy` reaches 0 in the second.
The gap between the two is what a target says about its image.

Method: Caron et al. 2021, "Emerging Properties in Self-Supervised Vision Transformers". It gives no
recipe for this scale, so the head's size, the crops and the schedule are ours. With them it
learns slowly: docs/curves.md has the scores. For a short run, use --recipe small.

    python dino.py --n 4000 --seed 43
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
    """Beside the shared flags, which default to 1000 epochs, batch 250 and WSD at lr 5e-4."""

    prototypes: int = flag(1024, "K, the number of prototypes", least=2)
    head_width: int = flag(512, "the width of the head's hidden layers", least=1)
    small_crops: int = flag(4, "how many crops only the student sees", least=0)
    small_size: int | None = flag(None, "a small crop's side (default: half an image)", least=8)
    strong_views: bool = flag(False, "use the critical-periods paper's jitter, and blur")
    min_crop: float = flag(0.25, "a large crop covers at least this share", least=0.05, most=1)
    student_temperature: float = flag(0.1, "divides the student's scores", least=1e-3)
    teacher_temperature: float = flag(0.04, "divides the teacher's scores", least=1e-3)
    centre_momentum: float = flag(0.9, "the momentum of the centre", least=0, most=1)
    momentum: float | None = flag(
        None, "the teacher's first momentum (default: 0.996; less in a short run)", least=0, most=1
    )
    frozen_epochs: int = flag(1, "keep the prototypes fixed for this many epochs", least=0)
    drop_path: float = flag(0.1, "the student's rate of stochastic depth", least=0, most=1)
    weight_decay: float = flag(0.04, "the weight decay at the start of the run", least=0)
    final_weight_decay: float = flag(0.4, "the weight decay at the end of the run", least=0)
    clip: float = flag(3.0, "clip each tensor's gradient to this norm", least=1e-6)
    # The following options are ours. They are off by default, and --recipe small uses them.
    max_crop: float = flag(1.0, "a large crop covers at most this share", least=0, most=1)
    view_size: int | None = flag(None, "a large crop's side (default: the image's)", least=1)
    linear_head: bool = flag(False, "make the head one linear layer and a BatchNorm")
    sinkhorn: bool = flag(False, "balance the targets by Sinkhorn-Knopp, and not by the centre")
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")


def dino_loss(student_scores: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Scores (V, B, K) of all V crops, and the teacher's q (2, B, K) for the first two of them."""
    log_p = (student_scores / temperature).log_softmax(dim=2)
    pairs = [(i, j) for i in range(len(targets)) for j in range(len(log_p)) if j != i]
    return torch.stack([-(targets[i] * log_p[j]).sum(dim=1).mean() for i, j in pairs]).mean()


def sinkhorn(logits: Tensor) -> Tensor:
    """(R, K) -> targets whose rows sum to 1, and which give every prototype about the same load."""
    for _ in range(3):  # in turn, share each prototype among the rows, and each row among them
        logits = logits.log_softmax(dim=0).log_softmax(dim=1)
    return logits.exp()


class Network(nn.Module):
    """The student or the teacher: crops (V, B, 3, S, S) -> scores (V, B, K)."""

    def __init__(self, cfg: Config, drop_path: float) -> None:
        super().__init__()
        self.encoder = common.encoder(cfg, drop_path=drop_path)
        if isinstance(self.encoder, common.ViT):
            self.encoder.patch_embed.proj.reset_parameters()  # DINO leaves it at torch's default
        if cfg.linear_head:
            norm = nn.BatchNorm1d(256, track_running_stats=False)
            self.head = nn.Sequential(nn.Linear(self.encoder.width, 256), norm)
        else:
            self.head = nn.Sequential(
                nn.Linear(self.encoder.width, cfg.head_width),
                nn.GELU(),
                nn.Linear(cfg.head_width, cfg.head_width),
                nn.GELU(),
                nn.Linear(cfg.head_width, 256),
            )
        common.initialize(self.head)
        self.prototypes = nn.Linear(256, cfg.prototypes, bias=False)

    def forward(self, crops: Tensor) -> Tensor:
        z = self.head(self.encoder(crops.flatten(0, 1))).unflatten(0, crops.shape[:2])
        # Weight normalisation with a gain of 1. The scores are cosines, which the temperatures
        # assume, and which they magnify too much for half precision.
        with torch.autocast(z.device.type, enabled=False):
            return F.normalize(z.float(), dim=2) @ F.normalize(self.prototypes.weight, dim=1).T


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.student = Network(cfg, cfg.drop_path)
        self.teacher = Network(cfg, drop_path=0).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.centre = nn.Buffer(torch.zeros(cfg.prototypes))  # a buffer, so checkpoints keep it

    def views(self, images: Tensor) -> tuple[Tensor, ...]:
        """Images in [0, 1] -> two large crops (2, B, 3, S, S), then any small ones."""
        cfg = self.cfg

        def view(low: float, high: float, size: int, blur: float, solarize: float = 0) -> Tensor:
            x = common.random_crop(images, (low, high), size)
            x = common.random_flip(x, any_orientation=cfg.any_orientation)
            if cfg.colour:  # the jitter is of brightness, contrast, saturation and hue
                jitter = (0.8, 0.8, 0.8, 0.2) if cfg.strong_views else (0.4, 0.4, 0.2, 0.1)
                x = common.random_grayscale(common.random_jitter(x, 0.8, *jitter), p=0.2)
            if cfg.strong_views:
                x = common.random_blur(x, p=blur)
            if cfg.colour:
                x = common.random_solarize(x, p=solarize)
            return common.normalize(x)

        size, small_size = cfg.view_size or cfg.image_size, cfg.small_size or cfg.image_size // 2
        large = [view(cfg.min_crop, cfg.max_crop, size, blur=1, solarize=p) for p in (0, 0.2)]
        small = [view(0.05, cfg.min_crop, small_size, blur=0.5) for _ in range(cfg.small_crops)]
        return tuple(torch.stack(crops) for crops in (large, small) if crops)

    def forward(self, large: Tensor, *small: Tensor) -> Tensor:
        student_scores = torch.cat([self.student(crops) for crops in (large, *small)])
        with torch.no_grad():  # both are kept, for the loop to read after the update
            self.scores = self.teacher(large)
            tau = self.cfg.teacher_temperature
            if self.cfg.sinkhorn:
                self.targets = sinkhorn(self.scores.flatten(0, 1) / tau).view_as(self.scores)
            else:
                self.targets = ((self.scores - self.centre) / tau).softmax(dim=2)
        return dino_loss(student_scores, self.targets, self.cfg.student_temperature)


def entropy(p: Tensor) -> Tensor:
    return -torch.xlogy(p, p).sum(dim=-1)


def watch_for_collapse(run: common.Run, targets: Tensor) -> None:
    """Healthy: each crop is given to few prototypes, while the batch as a whole uses many."""
    teacher_entropy = entropy(targets).mean()
    usage_entropy = entropy(targets.mean(dim=(0, 1)))
    run.log(teacher_entropy=teacher_entropy, usage_entropy=usage_entropy)
    # Only as an epoch ends, as it waits for the device, and not while the teacher is still young.
    step = run.state.step + 1
    if step % run.steps_per_epoch == 0 and step >= min(1000, run.total_steps / 2):
        if teacher_entropy > 0.99 * math.log(targets.shape[2]):
            run.warn("collapse to uniform targets; try a lower --teacher-temperature")
        elif usage_entropy < 0.1:
            run.warn("collapse onto one prototype; try a higher --teacher-temperature")
        elif usage_entropy - teacher_entropy < 0.02:
            run.warn("collapse to one target for all images; try a higher --momentum")


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay)
    return torch.optim.AdamW(common.decay_groups(model, cfg.weight_decay), cfg.lr, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 3e-3,
    "batch_size": 100,
    "linear_head": True,
    "prototypes": 512,
    "sinkhorn": True,
    "teacher_temperature": 0.03,
    "momentum": 0.95,
    "frozen_epochs": 0,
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
    momentum = common.starting_momentum(cfg.momentum, run.total_steps, usual=0.996)

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        decay = common.cosine(cfg.weight_decay, cfg.final_weight_decay, run.progress)
        opt.param_groups[0]["weight_decay"] = decay
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        grad_norm = common.clip_each(model.student, cfg.clip)
        if run.epoch < cfg.frozen_epochs:
            model.student.prototypes.weight.grad = None  # not 0, or AdamW would still decay it
        run.update()
        common.ema_update(model.teacher, model.student, common.cosine(momentum, 1, run.progress))
        # After the loss, and from the raw scores rather than the targets.
        model.centre.lerp_(model.scores.mean(dim=(0, 1)), 1 - cfg.centre_momentum)
        run.log(loss=loss, grad_norm=grad_norm)
        watch_for_collapse(run, model.targets)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
