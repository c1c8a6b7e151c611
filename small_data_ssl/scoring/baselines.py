"""What pretraining has to beat. Each looks to probe.py like an encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from small_data_ssl.images.store import Images
from small_data_ssl.training.augment import MEAN, STD
from small_data_ssl.training.pretrained import timm_model


class Baseline(nn.Module):
    pool, cls_token = "mean", None

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.image_size = self.cached_size = image_size
        self.place = nn.Parameter(torch.empty(0))  # common.features asks a weight for its device

    def own_view(self, images: Images) -> Images:
        return images


class Pixels(Baseline):
    """The image itself, averaged down to 8 x 8: what a probe can do with no encoder at all."""

    arch, width = "pixels", 3 * 8 * 8

    def forward(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images.cpu(), 8).flatten(1)  # MPS pools only multiples of 8


class Colour(Baseline):
    """Each channel's mean, spread and nine deciles: the colours, but not where they are."""

    arch, width = "colour", 3 * 11

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(2).sort(dim=2).values  # (B, 3, pixels)
        deciles = x[..., [tenth * x.shape[2] // 10 for tenth in range(1, 10)]]
        return torch.cat([x.mean(dim=2), x.std(dim=2), deciles.flatten(1)], dim=1)


class Pretrained(Baseline):
    """A timm model. It reads the original files, by its own resizing, crop and normalisation."""

    def __init__(self, name: str, cached_size: int) -> None:
        super().__init__(cached_size)
        self.model = timm_model(name)
        from timm.data import create_transform, resolve_model_data_config

        self.config = resolve_model_data_config(self.model)
        self.transform = create_transform(**self.config, normalize=False)  # an image -> uint8
        self.arch, self.width = (
            self.model.pretrained_cfg["architecture"],
            self.model.head_hidden_size,
        )
        self.image_size = self.config["input_size"][-1]

    def own_view(self, images: Images) -> Images:
        return images.reread(self.transform, self.image_size)

    def forward(self, images: Tensor) -> Tensor:
        both = MEAN, STD, self.config["mean"], self.config["std"]
        our_mean, our_std, mean, std = (images.new_tensor(x).view(3, 1, 1) for x in both)
        return self.model((images * our_std + our_mean - mean) / std)
