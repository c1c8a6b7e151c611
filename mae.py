"""MAE: hide three quarters of the patches, and paint them back in.

The encoder sees only the visible patches. A small decoder gets their tokens, and a learned
placeholder at every hidden position, and predicts the hidden pixels:

    loss = mean over hidden patches of mean((prediction - standardised patch)^2)

Standardising each patch by its own mean and variance makes the task about edges and texture, rather
than about brightness, which the neighbours give away.

Why it does not collapse: the targets are pixels, which the network cannot change.

kNN follows MAE's quality poorly, so this script uses cosine and keeps the last weights. For the
same reason, its paper probes standardised features: `probe.py --standardize`.

Method: He et al. 2022, "Masked Autoencoders Are Scalable Vision Learners". It gives no recipe for
this scale, so the decoder's size and the schedule are ours.

    python mae.py --n 4000 --seed 43
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """Beside the shared flags, which default to 1000 epochs, batch 250 and lr 5e-4."""

    schedule: str = "cosine"
    mask_ratio: float = flag(0.75, "the share of patches that is hidden", least=0, most=1)
    decoder_width: int = flag(192, "the decoder's width; it has one head for every 64", least=4)
    decoder_depth: int = flag(4, "how many blocks the decoder has", least=1)
    normalize_targets: bool = flag(True, "standardise each target patch")
    min_crop: float = flag(0.25, "a view covers at least this share of the image", least=0, most=1)
    weight_decay: float = flag(0.05, "the weight decay; biases and gains have none", least=0)
    # The following option is ours. It is off by default, and --recipe small uses it.
    muon: bool = flag(False, "train the blocks' matrices with the Muon optimiser, not AdamW")


def reconstruction_loss(predictions: Tensor, patches: Tensor, normalize: bool) -> Tensor:
    """Both are (B, hidden patches, 3 p p)."""
    if normalize:  # over a patch's three channels together
        variance, mean = torch.var_mean(patches, dim=2, keepdim=True)
        patches = (patches - mean) / (variance + 1e-6).sqrt()
    return (predictions - patches).square().mean()


class Decoder(nn.Module):
    def __init__(self, encoder: common.ViT, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Buffer(common.sincos_positions(encoder.grid, width))
        self.blocks = common.Blocks(width, depth, heads=max(1, width // 64))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.to_pixels = nn.Linear(width, 3 * encoder.patch_size**2)
        common.initialize(self, xavier=True)

    def forward(self, tokens: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """The encoder's tokens (B, 1 + V, D) -> the hidden patches' pixels (B, N - V, 3 p p)."""
        x = self.embed(tokens).float()
        cls, seen = x[:, :1], x[:, 1:] + self.positions[visible]
        placeholders = self.mask_token + self.positions[hidden]
        # Attention knows where a token is only by its position vector, so there is no need to put
        # the patches back in order. The placeholders go first: theirs are the rows that we want.
        x = self.blocks(torch.cat([placeholders, cls, seen], dim=1), rows=hidden.shape[1])
        return self.to_pixels(self.norm(x))


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = common.vit(cfg, sincos=True, xavier=True)
        self.decoder = Decoder(self.encoder, cfg.decoder_width, cfg.decoder_depth)
        self.patches = self.encoder.grid**2
        self.visible = int(self.patches * (1 - cfg.mask_ratio))
        if not 0 < self.visible < self.patches:
            raise common.InputError(
                f"--mask-ratio {cfg.mask_ratio} leaves {self.visible} of {self.patches} patches "
                "visible; some must be visible and some hidden"
            )

    def views(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Images in [0, 1] -> one view, and the indices of its visible and its hidden patches."""
        x = common.random_crop(images, scale=(self.cfg.min_crop, 1))
        x = common.random_flip(x, any_orientation=self.cfg.any_orientation)
        order = torch.rand(len(x), self.patches, device=x.device).argsort(dim=1)  # B shuffles
        return common.normalize(x), order[:, : self.visible], order[:, self.visible :]

    def forward(self, view: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        tokens = self.encoder.tokens(view, keep=visible)  # no placeholder enters the encoder
        predictions = self.decoder(tokens, visible, hidden)
        patches = common.take(common.patchify(view, self.encoder.patch_size), hidden)
        return reconstruction_loss(predictions.float(), patches, self.cfg.normalize_targets)


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay, betas=(0.9, 0.95))
    groups = common.decay_groups(model, cfg.weight_decay)
    return torch.optim.AdamW(groups, cfg.lr, betas=(0.9, 0.95), fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "muon": True,
    "lr": 4e-3,
    "decoder_width": 64,
    "decoder_depth": 2,
    "mask_ratio": 0.7,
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
        grad_norm = common.gradient_norm(model)
        run.update()
        run.log(loss=loss, grad_norm=grad_norm)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
