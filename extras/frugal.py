"""Frugal: our own recipe, for getting the most from few images. It is no paper's method.

Take V small crops of each image, and let z_iv be the CLS token of crop v of image i, at unit
length. An image's prototype is the sum of its *other* crops, and each crop must pick out its own:

    p_iv = sum_{u != v} z_iu, at unit length
    loss = mean over i and v of  -log softmax_j(z_iv . p_jv / temperature)[i]

Why it does not collapse: as in moco.py, the batch's other images are negatives. There is no
projector, so the loss shapes the very features that are evaluated.

The rest is about wasting no image. A crop has 17 tokens in place of 65, and a batch 50 images in
place of 250. Muon moves every direction of a matrix at the same pace. And the ViT starts with
what it would otherwise have to learn: edges matter more than brightness, and patches attend to
their neighbours. docs/frugal.md measures what each of these is worth.

Muon: Jordan et al. 2024, with the scale of Liu et al. 2025, "Muon is Scalable for LLM Training".
Attention: Trockman and Kolter 2023, "Mimetic Initialization of Self-Attention Layers".

    python extras/frugal.py --n 1000 --seed 43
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
    """Added to the shared flags. All of these defaults are ours."""

    batch_size: int = flag(50, "images per step", least=2)
    lr: float = flag(2e-3, "peak learning rate, of both Muon and AdamW", least=0)
    warmup_steps: int | None = flag(100, "steps of linear warm-up", least=0)
    crops: int = flag(7, "V; seven cost what barlow.py's two views do", least=2)
    crop_size: int | None = flag(None, "a view's side; otherwise half of --image-size", least=1)
    min_crop: float = flag(0.08, "a view shows at least this share of the image", least=0, most=1)
    max_crop: float = flag(0.4, "and at most this share", least=0, most=1)
    temperature: float = flag(0.1, "divides the cosine similarities", least=1e-3)
    weight_decay: float = flag(0.05, "not on biases and gains", least=0)
    clip: float = flag(1.0, "the gradient is scaled down to this norm; inf for never", least=1e-6)
    muon: bool = flag(True, "Muon for the blocks' matrices; otherwise AdamW for everything")
    whiten: bool = flag(True, "start with a patch embedding that favours edges and colour")
    mimetic: bool = flag(True, "start with attention that looks like a trained ViT's")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_crop > self.max_crop:
            raise common.InputError(
                f"--min-crop {self.min_crop} is above --max-crop {self.max_crop}"
            )


def prototype_loss(z: Tensor, temperature: float) -> Tensor:
    """The features of V crops of B images, (V, B, D) -> the loss."""
    z = F.normalize(z, dim=2)
    prototypes = F.normalize(z.sum(dim=0) - z, dim=2)  # (V, B, D), each without its own crop
    logits = z @ prototypes.mT / temperature  # (V, B, B), with the right answers on the diagonal
    return -logits.log_softmax(dim=2).diagonal(dim1=1, dim2=2).mean()


@torch.no_grad()
def whiten_patches(encoder: common.ViT) -> None:
    """Most of a patch's variance is its brightness, and a random filter sees little else.

    A photograph's amplitudes fall as 1 / frequency, and are smaller in colour than in grey. So
    draw the filters as mixtures of cosine waves, with gains that undo most of both.
    """
    p, k = encoder.patch_size, torch.arange(encoder.patch_size)
    waves = F.normalize(torch.cos(math.pi * k[:, None] * (k + 0.5) / p), dim=1)  # the DCT, (p, p)
    frequency = (k[:, None] ** 2 + k**2).sqrt().view(-1, 1)
    patterns = torch.kron(waves, waves) * (frequency + 0.4) ** 0.7  # (p p, p p)
    grey_and_colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
    basis = torch.kron(grey_and_colours * torch.tensor([[1], [2.5], [2.5]]), patterns)
    mixture = nn.init.orthogonal_(torch.empty(encoder.width, len(basis)))
    filters = mixture / mixture.std() @ basis * 0.66 / p  # tokens with a spread of about 1.5
    encoder.patch_embed.proj.weight.copy_(filters.view(-1, 3, p, p))


@torch.no_grad()
def mimic_attention(encoder: common.ViT) -> None:
    """In a trained ViT, W_q^T W_k is near the identity, and W_proj W_v near its negative.

    The first makes a token attend to similar tokens, and sin-cos positions make neighbours similar.
    """
    width = encoder.width

    def factors(noise: float, identity: float, rank: int) -> tuple[Tensor, Tensor]:
        """A and B, each (rank, D), with A^T B as near as can be to a noisy multiple of I."""
        target = noise * torch.randn(width, width) / width**0.5 + identity * torch.eye(width)
        u, s, vh = torch.linalg.svd(target)
        return (s.sqrt() * u).T[:rank], (s.sqrt()[:, None] * vh)[:rank]

    # At full scale, the positions would drown the patches.
    encoder.pos_embed[0, 1:] = 0.2 * common.sincos_positions(encoder.grid, width)
    for attention in (m for m in encoder.modules() if isinstance(m, common.Attention)):
        heads = [factors(0.7, 0.7, width // encoder.heads) for _ in range(encoder.heads)]
        queries, keys = zip(*heads, strict=True)
        projection, values = factors(0.4, -0.4, width)
        attention.qkv.weight.copy_(torch.cat([*queries, *keys, values]))
        attention.proj.weight.copy_(projection.T)


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.vit(cfg)
        if cfg.whiten:
            whiten_patches(self.encoder)
        if cfg.mimetic:
            mimic_attention(self.encoder)

    def views(self, images: Tensor) -> tuple[Tensor, ...]:
        """Images (B, 3, S, S) in [0, 1] -> V small views, with milder colours than barlow.py's."""
        cfg = self.cfg
        scale, size = (cfg.min_crop, cfg.max_crop), cfg.crop_size or cfg.image_size // 2
        x = torch.cat([common.random_crop(images, scale, size) for _ in range(cfg.crops)])
        x = common.random_flip(x)
        if cfg.colour:
            x = common.random_jitter(
                x, p=0.8, brightness=0.24, contrast=0.24, saturation=0.12, hue=0.06
            )
            x = common.random_grayscale(x, p=0.1)
        return common.normalize(x).chunk(cfg.crops)

    def forward(self, *views: Tensor) -> Tensor:
        z = self.encoder(torch.cat(views)).unflatten(0, (len(views), -1))  # (V, B, D)
        with torch.autocast(z.device.type, enabled=False):
            return prototype_loss(z.float(), self.cfg.temperature)


def orthogonalize(x: Tensor) -> Tensor:
    """Matrices U S V^T, (L, M, N) -> about U V^T: the same directions, all of length near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT  # so that x x^T is the smaller square
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)  # now no singular value is above 1
    for _ in range(5):  # Newton-Schulz: each s becomes 3.4445 s - 4.775 s^3 + 2.0315 s^5
        square = x @ x.mT
        x = torch.baddbmm(x, 2.0315 * square @ square - 4.775 * square, x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Orthogonalised Nesterov momentum for `matrices`, and AdamW for the model's other weights."""

    def __init__(
        self, model: nn.Module, matrices: list[Tensor], lr: float, weight_decay: float
    ) -> None:
        groups = common.decay_groups(model, weight_decay)
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in set(matrices)]
        for shape in sorted({m.shape for m in matrices}):  # those of one shape go as one batch
            groups.append({"params": [m for m in matrices if m.shape == shape]})
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        if getattr(self, "found_inf", False):  # fp16's scaler has a fused optimiser skip the step
            return
        for group in self.param_groups[2:]:
            weights, lr = group["params"], group["lr"]
            gradient = torch.stack([weight.grad for weight in weights])
            if not (state := self.state[weights[0]]):  # AdamW will load no state without a step
                state.update(momentum=torch.zeros_like(gradient), step=torch.tensor(0.0))
            momentum = state["momentum"].lerp_(gradient, 0.05)
            updates = orthogonalize(gradient.lerp_(momentum, 0.95))
            scale = 0.2 * max(weights[0].shape) ** 0.5  # entries of about 0.2, as AdamW's are
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=lr * scale)
                weight.grad = None  # so that AdamW passes it by
        super().step()


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    matrices: list[Tensor] = [p for p in model.encoder.blocks.parameters() if p.ndim == 2]
    return Muon(model, matrices if cfg.muon else [], cfg.lr, cfg.weight_decay)


def main(cfg: Config) -> None:
    device = common.setup(cfg)
    model = Model(cfg).to(device)
    opt = optimizer(model, cfg)
    run = common.Run(cfg, model, opt, encoder=model.encoder)

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        views = model.views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        with run.autocast:  # Muon's products need no more precision than the model's
            run.update()
        run.log(loss=loss, grad_norm=grad_norm)


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
