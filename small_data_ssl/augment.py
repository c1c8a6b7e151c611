"""Augmentation of whole batches on the device, with a separate draw for each image.

Images are floats in [0, 1] of shape (B, 3, S, S). torchvision's transforms would draw once for the
whole batch. These never wait for the device, and their shapes are fixed, so they compile.
The method scripts reach them through `common`, and each script holds its own recipe.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def uniform(low: float, high: float, *shape: int, device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(low, high)


def sometimes(p: float, changed: Tensor, images: Tensor) -> Tensor:
    """Each image takes its changed form with probability p."""
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < p, changed, images)


def random_boxes(images: Tensor, scale: tuple[float, float]) -> Tensor:
    """(B, 4): top, left, height, width. Area uniform in `scale`, aspect log-uniform to 4/3."""
    count, side, device = len(images), images.shape[-1], images.device
    area = side**2 * uniform(*scale, count, 10, 1, device=device)  # ten tries for each image
    stretch = uniform(math.log(3 / 4), math.log(4 / 3), count, 10, 1, device=device).exp()
    tries = torch.cat([area / stretch, area * stretch], dim=2).sqrt().round()  # (B, 10, 2)
    tries = F.pad(tries, (0, 0, 0, 1), value=side)  # if none fits, the whole image
    first = ((tries >= 1) & (tries <= side)).all(dim=2).int().argmax(dim=1)
    extent = tries[torch.arange(count, device=device), first]  # (B, 2)
    corner = (torch.rand(count, 2, device=device) * (side - extent + 1)).floor()
    return torch.cat([corner, extent], dim=1)


def resized_crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resize each image's box to size x size as Pillow does: bilinear, antialiased.

    Resampling is linear and treats the two axes alike, so it is one matrix on each side.
    """
    source = torch.arange(images.shape[-1], device=images.device) + 0.5  # pixel centres
    target = torch.arange(size, device=images.device)[:, None] + 0.5
    start, extent = boxes[:, :2, None, None], boxes[:, 2:, None, None]  # (B, 2 axes, 1, 1)
    zoom = extent / size
    distance = (start + target * zoom - source).abs() / zoom.clamp(min=1)  # (B, 2, size, S)
    weights = (1 - distance).clamp(min=0) * ((source > start) & (source < start + extent))
    weights = weights / weights.sum(dim=3, keepdim=True)
    return weights[:, :1] @ images @ weights[:, 1:].mT


def random_crop(images: Tensor, scale: tuple[float, float], size: int | None = None) -> Tensor:
    return resized_crop(images, random_boxes(images, scale), size or images.shape[-1])


def random_flip(images: Tensor, p: float = 0.5, any_orientation: bool = False) -> Tensor:
    """Left to right. Two more mirrors give all eight flips and quarter turns, equally often."""
    if any_orientation:
        images = sometimes(0.5, images.mT, images).contiguous()
        images = sometimes(0.5, images.flip(2), images)
    return sometimes(p, images.flip(3), images)


def luminance(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


def random_grayscale(images: Tensor, p: float) -> Tensor:
    return sometimes(p, luminance(images), images)


def random_solarize(images: Tensor, p: float) -> Tensor:
    return sometimes(p, torch.minimum(images, 1 - images), images)  # the bright half is inverted


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate each image's hue by its share of a full turn. Saturation and value stay."""
    red, green, blue = images.unbind(dim=1)
    value = images.amax(dim=1)
    chroma = value - images.amin(dim=1)
    hue = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == value, green - blue, hue) / chroma.clamp(min=1e-8)  # in sixths
    hue = hue + 6 * turns[:, None, None]
    # A channel is at `value` within one sixth of its own hue, and `chroma` lower beyond two.
    own = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    away = (hue[:, None] - own) / 6  # (B, 3, S, S), in turns
    sixths = 6 * (away - away.round()).abs()
    return value[:, None] - chroma[:, None] * (sixths - 1).clamp(0, 1)


def jitter(images: Tensor, amounts: Tensor, places: Tensor) -> Tensor:
    """Change brightness, contrast, saturation and hue by `amounts` (B, 4), of which 0 is no change.

    `places` (B, 4) gives each change's place, 0 to 3, in that image's order. Hue is the costly one,
    so all images take it together, after up to three of the others and before up to three.
    """
    turns = torch.arange(-3, 4, device=images.device)[:, None, None]
    due = amounts[:, :3] * (places[:, :3] - places[:, 3:] == turns)  # one at most is not 0
    due = due[..., None, None, None]  # (7 turns, B, 3 changes, 1, 1, 1)
    gains, (_, contrasts, saturations) = 1 + due.sum(dim=2), (-due).unbind(dim=2)
    for turn in range(7):
        if turn == 3:
            images = shift_hue(images, amounts[:, 3])
            continue
        # All three push away from something: black, the image's mean grey, or the pixel's grey.
        grey = luminance(images)
        offset = contrasts[turn] * grey.mean(dim=(2, 3), keepdim=True)
        offset = offset.addcmul(saturations[turn], grey)
        images = offset.addcmul(gains[turn], images).clamp_(0, 1)
    return images


def random_jitter(
    images: Tensor, p: float, brightness: float, contrast: float, saturation: float, hue: float
) -> Tensor:
    count, device = len(images), images.device
    limits = (brightness, contrast, saturation, hue)
    amounts = torch.stack([uniform(-limit, limit, count, device=device) for limit in limits], dim=1)
    places = torch.rand(count, 4, device=device).argsort(dim=1)
    return sometimes(p, jitter(images, amounts, places), images)


def blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """A Gaussian of each image's own width, over 13 pixels, with the edges mirrored."""
    count, _, side, _ = images.shape
    reach = min(6, side - 1)
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas[:, None]) ** 2).softmax(dim=1).repeat_interleave(3, dim=0)
    x = F.pad(images, [reach] * 4, mode="reflect").flatten(0, 1)[None]  # one image of 3 B channels
    x = F.conv2d(x, kernels[:, None, :, None], groups=3 * count)
    return F.conv2d(x, kernels[:, None, None, :], groups=3 * count).reshape(images.shape)


def random_blur(images: Tensor, p: float) -> Tensor:
    return sometimes(p, blur(images, uniform(0.1, 2, len(images), device=images.device)), images)


def normalize(images: Tensor) -> Tensor:
    return torch.stack([(images[:, c] - MEAN[c]) / STD[c] for c in range(3)], dim=1)


def noise_like(images: Tensor) -> Tensor:
    """Gaussian pixels with ImageNet's mean and spread, so about N(0, 1) once normalised."""
    noise = torch.randn_like(images)
    return torch.stack([MEAN[c] + STD[c] * noise[:, c] for c in range(3)], dim=1).clamp(0, 1)
