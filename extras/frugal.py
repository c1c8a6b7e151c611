"""Frugal: our own recipe, for getting the most from few images. It is no paper's method.

Take V small crops of each image, and let z_iv be the mean feature of crop v of image i, at unit
length. An image's prototype is the sum of its *other* crops, and each crop must pick out its own:

    p_iv = sum_{u != v} z_iu, at unit length
    loss = mean over i and v of  -log softmax_j(z_iv . p_jv / temperature)[i]

Why it does not collapse: as in moco.py, the batch's other images are negatives. There is no
projector, so the loss shapes the very features that are evaluated.

A small set can be learned by heart. So most images are first blended with another, to make a new
picture at every step, and the weights decay fast. The rest saves arithmetic. Four crops of 17
tokens replace two views of 65, and batches of 50 give five times the updates. Muon makes a matrix's
weak directions learn as fast as its strong ones. And the ViT starts out knowing that edges matter
more than brightness. With --arch conv, this is the recipe of `run_all.sh record`, which
docs/record.md describes.

The loss is InfoNCE, van den Oord et al. 2018, on the small crops of Caron et al. 2020, "SwAV".
Blending: Zhang et al. 2018, "mixup: Beyond Empirical Risk Minimization".
Muon: Jordan et al. 2024, with the scale of Liu et al. 2025, "Muon is Scalable for LLM Training".

    python extras/frugal.py --n 1000 --seed 43
"""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import flag


@dataclass
class Config(common.Config):
    """Added to the shared flags. All of these defaults are ours."""

    batch_size: int = flag(50, "how many images each update sees", least=2)
    lr: float = flag(2e-3, "the learning rate at its peak, for both Muon and AdamW", least=0)
    warmup_steps: int | None = flag(100, "the learning rate rises for this many steps", least=0)
    crops: int = flag(4, "V, the number of views of each image", least=2)
    crop_grid: int | None = flag(
        None, "a view's side in patches (default: half the image's)", least=1
    )
    min_crop: float = flag(0.08, "a view covers at least this share of the image", least=0, most=1)
    max_crop: float = flag(0.4, "a view covers at most this share of the image", least=0, most=1)
    temperature: float = flag(0.05, "divides the cosine similarities", least=1e-3)
    weight_decay: float = flag(0.5, "the weight decay; biases and gains have none", least=0)
    clip: float = flag(1.0, "clip the gradient to this norm (inf turns clipping off)", least=1e-6)
    muon: bool = flag(True, "train the blocks' matrices with the Muon optimiser, not AdamW")
    whiten: bool = flag(True, "start with a patch embedding that favours edges and colour")
    _: KW_ONLY
    pool: str = flag(
        "mean", "use the patch mean or the CLS token as the feature", choices=("mean", "cls")
    )
    mix: float = flag(0.7, "the share of images that are blended with another", least=0, most=1)
    mild: bool = flag(True, "change colours about half as much as barlow.py does")


def prototype_loss(z: Tensor, temperature: float) -> Tensor:
    """The features of V crops of B images, (V, B, D) -> the loss."""
    z = F.normalize(z, dim=2)
    prototypes = F.normalize(z.sum(dim=0) - z, dim=2)  # (V, B, D), each without its own crop
    logits = z @ prototypes.mT / temperature  # (V, B, B), with the right answers on the diagonal
    return -logits.log_softmax(dim=2).diagonal(dim1=1, dim2=2).mean()


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder, self.crop_size = common.encoder(cfg, pool=cfg.pool), cfg.image_size // 2
        if isinstance(vit := self.encoder, common.ViT):
            self.crop_size = (cfg.crop_grid or max(1, vit.grid // 2)) * vit.patch_size
            if cfg.whiten:
                common.whiten_patches(vit)

    def views(self, images: Tensor) -> tuple[Tensor, ...]:
        """Images (B, 3, S, S) in [0, 1] -> V small views of each."""
        cfg, scale = self.cfg, (self.cfg.min_crop, self.cfg.max_crop)
        if cfg.mix:  # before the crops, so that all V show the same blend
            share = common.uniform(0, 0.5, len(images), 1, 1, 1, device=images.device)
            images = common.sometimes(cfg.mix, images.lerp(images.roll(1, dims=0), share), images)
        x = torch.cat([common.random_crop(images, scale, self.crop_size) for _ in range(cfg.crops)])
        x = common.random_flip(x, any_orientation=cfg.any_orientation)
        if cfg.colour:
            amounts = (0.24, 0.24, 0.12, 0.06) if cfg.mild else (0.4, 0.4, 0.2, 0.1)
            x = common.random_jitter(x, 0.8, *amounts)
            x = common.random_grayscale(x, p=0.1 if cfg.mild else 0.2)
        return common.normalize(x).chunk(cfg.crops)

    def forward(self, *views: Tensor) -> Tensor:
        # A ViT resamples its positions to a crop's smaller grid. The evaluators use whole images.
        z = self.encoder(torch.cat(views)).unflatten(0, (len(views), -1))  # (V, B, D)
        with torch.autocast(z.device.type, enabled=False):
            return prototype_loss(z.float(), self.cfg.temperature)


def optimizer(model: Model, cfg: Config) -> torch.optim.Optimizer:
    if cfg.muon:
        return common.muon(model, cfg.lr, cfg.weight_decay)
    return torch.optim.AdamW(common.decay_groups(model, cfg.weight_decay), cfg.lr, fused=True)


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {
    "lr": 4e-3,
    "crops": 3,
    "min_crop": 0.25,
    "max_crop": 0.7,
    "mix": 0.3,
    "temperature": 0.1,
    "weight_decay": 0.05,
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
