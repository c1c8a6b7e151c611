"""The baselines that pretraining has to beat. probe.py treats each as it does an encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from small_data_ssl.augment import MEAN, STD, normalize
from small_data_ssl.images import Images
from small_data_ssl.pretrained import timm_model


class Baseline(nn.Module):
    pool, cls_token = "mean", None

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.place = nn.Parameter(torch.empty(0))  # common.features asks a weight for its device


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


class Patches(Baseline):
    """How near each patch is to each word of a k-means dictionary, pooled over four quadrants.

    Coates, Lee and Ng 2011, "An Analysis of Single-Layer Networks in Unsupervised Feature
    Learning". There is no network and no gradient, and fitting needs no label.
    """

    SIDE, PATCH, IMAGES = 32, 6, 50  # pixels of an image and of a patch; images to fit on

    def __init__(self, image_size: int, arch: str, width: int) -> None:
        """With as many features as the encoder `arch`, which is `width` wide."""
        super().__init__(image_size)
        self.arch, self.width, length = arch, width, 3 * self.PATCH**2
        self.mean = nn.Buffer(torch.zeros(length))
        self.whitening = nn.Buffer(torch.eye(length))
        self.words = nn.Buffer(torch.zeros(width // 4, length))

    def patches(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> every patch, (B, 27 x 27, 108), less its brightness and contrast."""
        x = F.unfold(F.interpolate(images, self.SIDE, mode="bilinear", antialias=True), self.PATCH)
        variance, mean = torch.var_mean(x.mT, dim=2, keepdim=True)
        return (x.mT - mean) / (variance + 0.003).sqrt()  # the paper's 10, in grey levels squared

    def fit(self, images: Images, seed: int) -> None:
        random = torch.Generator().manual_seed(seed)
        few = images[torch.randperm(len(images), generator=random)[: self.IMAGES]]
        x = self.patches(normalize(few.pixels / 255)).flatten(0, 1)
        # Neighbouring pixels are much alike. Whitening (ZCA) takes that out, and leaves edges.
        variances, directions = torch.linalg.eigh(x.T.cov())
        self.mean.copy_(mean := x.mean(dim=0))
        self.whitening.copy_(whitening := directions / (variances + 0.1).sqrt() @ directions.T)
        x = (x - mean) @ whitening
        words = x[torch.randperm(len(x), generator=random)[: len(self.words)]]
        for _ in range(30):  # k-means: each word moves to the mean of the patches nearest to it
            nearest = torch.cdist(x, words).argmin(dim=1)[:, None].expand_as(x)
            words = words.scatter_reduce(0, nearest, x, "mean", include_self=False)
        self.words.copy_(words)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            distances = torch.cdist((self.patches(images) - self.mean) @ self.whitening, self.words)
            # The paper's triangle code: how much nearer a word is than the average word, if at all.
            code = F.relu(distances.mean(dim=2, keepdim=True) - distances)
            maps = code.mT.unflatten(2, (self.SIDE - self.PATCH + 1, -1))  # (B, words, 27, 27)
            return F.avg_pool2d(maps, 14, stride=13).flatten(1)


class Pretrained(Baseline):
    """A timm model. `transform` resizes a whole original image to the model's size, as uint8."""

    def __init__(self, name: str, trained: bool = True) -> None:
        model = timm_model(name, trained)
        from timm.data import create_transform, resolve_model_data_config

        # timm would cut out the centre, but every other encoder sees the whole image.
        config = resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
        super().__init__(config["input_size"][-1])
        self.model, self.transform = model, create_transform(**config, normalize=False)
        self.arch, self.width = model.pretrained_cfg["architecture"], model.head_hidden_size
        self.statistics = MEAN, STD, config["mean"], config["std"]

    def forward(self, images: Tensor) -> Tensor:
        our_mean, our_std, mean, std = (images.new_tensor(x).view(3, 1, 1) for x in self.statistics)
        return self.model((images * our_std + our_mean - mean) / std)
