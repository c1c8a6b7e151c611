"""A ViT that learns from a frozen convolutional teacher. It is our own recipe, and no paper's.

A convolution is given what a ViT must learn from data: that neighbouring pixels belong together,
and that an edge is the same thing wherever it lies. So a small convolutional network learns good
features from a thousand images, where a ViT cannot. It can then hand them on, because it answers
for any crop or blend of those images. The ViT gets endless examples, and still needs no label:

    loss = mean((linear(the ViT's patch mean) - the teacher's feature)^2)
         + mean((linear(each patch's token) - the teacher's last map at that place)^2)

Why it does not collapse: the teacher is frozen, so the targets are fixed, as MAE's are.

Distillation: Hinton et al. 2015, "Distilling the Knowledge in a Neural Network". The teacher is a
run with --arch conv. docs/record.md has its command, and `bash run_all.sh sprint` runs both stages.

    python extras/student.py --n 1000 --seed 43 --teacher runs/conv/final.pt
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
    """Beside the shared flags. All of these defaults are ours."""

    epochs: int = 75
    batch_size: int = 50
    schedule: str = "cosine"
    lr: float = 7e-3
    warmup_steps: int | None = 20

    teacher: str | None = flag(None, "the final.pt of a run with --arch conv")
    teacher_size: int | None = flag(None, "its images' side (default: as it was trained)", least=8)
    teacher_arch: str = flag("conv", "its --arch, which is always read from --teacher")
    mirror: bool = flag(False, "learn the teacher's `mirror` feature, which ignores left and right")
    min_crop: float = flag(0.15, "a view covers at least this share of the image", least=0, most=1)
    mix: float = flag(0.3, "blend in up to this share of another image", least=0, most=1)
    sharp: float = flag(0.25, "the share of views that keep their full detail", least=0, most=1)
    weight_decay: float = flag(0.05, "the weight decay; biases and gains have none", least=0)


def student_loss(feature: Tensor, target: Tensor, tokens: Tensor, maps: Tensor) -> Tensor:
    """Features (B, D), twice; predictions for each patch (B, N, D); and maps (B, D, H, W)."""
    maps = F.interpolate(maps, math.isqrt(tokens.shape[1]), mode="bilinear").flatten(2).mT
    maps = maps - maps.mean(dim=(0, 1))
    # Both targets get a spread of about 1. A teacher's features have one of 0.3.
    return F.mse_loss(feature, target / 0.3) + F.mse_loss(tokens, maps / (maps.std() + 1e-6))


class Model(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        # Learned positions would start too faint to show where a patch is, so they are fixed.
        self.encoder = common.vit(cfg, pool="mean", sincos=True)
        common.whiten_patches(self.encoder)
        # `main` loads the teacher's weights. They are saved with the model from then on.
        pool = "mirror" if cfg.mirror else "pca"
        self.teacher = common.ConvNet(cfg.teacher_size or 32, pool, cfg.teacher_arch)
        self.teacher.requires_grad_(False).eval()
        self.to_feature = nn.Linear(self.encoder.width, self.teacher.width)
        self.to_map = nn.Linear(self.encoder.width, self.teacher.channels[-1])

    def views(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, S, S) in [0, 1] -> one crop, at the ViT's size and at the teacher's."""
        cfg, size = self.cfg, self.teacher.image_size
        share = common.uniform(0, cfg.mix, len(images), 1, 1, 1, device=images.device)
        x = common.random_crop(images.lerp(images.roll(1, dims=0), share), (cfg.min_crop, 1))
        x = common.normalize(common.random_flip(x, any_orientation=cfg.any_orientation))
        small = F.interpolate(x, size, mode="bilinear", antialias=True)
        # Mostly the ViT sees the teacher's crop, enlarged, as it will see CIFAR-10's small images.
        enlarged = F.interpolate(small, cfg.image_size, mode="bilinear")
        return common.sometimes(cfg.sharp, x, enlarged), small

    def forward(self, view: Tensor, small: Tensor) -> Tensor:
        with torch.no_grad():
            target, maps = (
                self.teacher(small),
                self.teacher.roots([*self.teacher.layers(small)][-1]),
            )
        tokens = self.encoder.tokens(view)[:, 1:]  # the CLS token is not trained
        feature, tokens = self.to_feature(tokens.mean(dim=1)), self.to_map(tokens)
        return student_loss(feature.float(), target, tokens.float(), maps)


def load_teacher(cfg: Config) -> common.ConvNet:
    teacher = cfg.teacher and common.load_encoder(cfg.teacher)
    if not (isinstance(teacher, common.ConvNet) and teacher.axes.any()):
        raise common.InputError(
            "--teacher needs final.pt, or a snapshot, of a run with --arch conv"
        )
    return teacher


# --recipe small lays these over the defaults. They are our own settings, for a CPU.
SMALL_RECIPE = common.SMALL_RECIPE | {"sharp": 1.0}


def main(cfg: Config) -> common.Trained:
    device = common.setup(cfg)
    teacher = load_teacher(cfg)
    cfg.fill(teacher_size=teacher.image_size)
    cfg.teacher_arch = teacher.arch  # so that fisher.py can build this model from the settings
    model = Model(cfg).to(device)
    model.teacher.load_state_dict(teacher.state_dict())
    opt = common.muon(model, cfg.lr, cfg.weight_decay)
    run = common.Run(cfg, model, opt, encoder=model.encoder, teacher=cfg.teacher)
    make_views = run.compiled(model.views)

    for images in run:  # sets the lr, and may reload model and opt: keep all state in those two
        views = make_views(images)
        with run.autocast:
            loss = model(*views)
        opt.zero_grad()
        run.backward(loss)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        run.update()
        run.log(loss=loss, grad_norm=grad_norm)
    return run.trained()


if __name__ == "__main__":
    common.launch(lambda: main(common.parse(Config)))
