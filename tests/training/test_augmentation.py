"""Each primitive against torchvision at equal parameters, and its draws against their law."""

import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import RandomResizedCrop

from small_data_ssl import augment


def distance(a, b):
    """Kolmogorov-Smirnov. For 4,000 draws a side of one law, it passes 0.05 once in 10,000."""
    a, b = a.double().sort().values, b.double().sort().values
    points = torch.cat([a, b])
    below_a, below_b = (torch.searchsorted(s, points, right=True) / len(s) for s in (a, b))
    return (below_a - below_b).abs().max()


@pytest.mark.parametrize("size", [64, 32, 17])
def test_crop_equals_torchvision(size):
    images = torch.rand(20, 3, 64, 64)
    boxes = augment.random_boxes(images, (0.05, 1))
    boxes[0] = torch.tensor([0, 0, 64, 64])
    boxes[1] = torch.tensor([63, 60, 1, 4])
    expected = [
        TF.resized_crop(image, *box.int().tolist(), [size, size], antialias=True)
        for image, box in zip(images, boxes, strict=True)
    ]
    assert_close(
        augment.resized_crop(images, boxes, size), torch.stack(expected), atol=2e-5, rtol=0
    )


def test_crop_is_within_rounding_of_pillow():
    pixels = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    expected = TF.resized_crop(
        Image.fromarray(pixels.permute(1, 2, 0).numpy()), 5, 9, 40, 33, 2 * [64]
    )
    ours = augment.resized_crop(pixels[None].float(), torch.tensor([[5.0, 9, 40, 33]]), 64)[0]
    assert np.abs(ours.permute(1, 2, 0).numpy() - np.asarray(expected)).max() <= 1.01


@pytest.mark.parametrize("scale", [(0.25, 1), (0.05, 0.4), (0.97, 1)])
def test_boxes_follow_torchvisions_law(scale):
    image = torch.zeros(3, 64, 64)
    theirs = [RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(4000)]
    theirs, ours = torch.tensor(theirs), augment.random_boxes(image.expand(4000, -1, -1, -1), scale)

    def statistics(boxes):
        top, left, height, width = boxes.double().T
        return top, left, height, width, height * width, height / width, top + height, left + width

    for a, b in zip(statistics(ours), statistics(theirs), strict=True):
        assert distance(a, b) < 0.05
    assert (ours[:, :2] + ours[:, 2:]).max() == 64 and ours.min() == 0


def test_jitter_equals_torchvision_in_every_order():
    places = torch.tensor(list(itertools.permutations(range(4))))
    images = torch.rand(24, 3, 16, 16)
    images[:, :, 0, :4] = torch.tensor([[0, 1, 0.5, 1], [0, 1, 0.5, 1], [0, 1, 0.5, 0]])  # ties
    amounts = (2 * torch.rand(24, 4) - 1) * torch.tensor([0.8, 0.8, 0.8, 0.5])
    changes = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
    ours = augment.jitter(images, amounts, places)
    for image, amount, place, result in zip(images, amounts.tolist(), places, ours, strict=True):
        for i in place.argsort().tolist():
            image = changes[i](image, amount[i] + (i < 3))
        assert_close(result, image, atol=2e-5, rtol=0)


def test_jitter_draws(monkeypatch):
    drawn = []
    monkeypatch.setattr(augment, "jitter", lambda x, *args: drawn.extend(args) or x)
    augment.random_jitter(torch.rand(4800, 3, 1, 1), 1, 0.4, 0.3, 0.2, 0.1)
    amounts, places = drawn
    for column, limit in zip(amounts.T, (0.4, 0.3, 0.2, 0.1), strict=True):
        assert distance(column, torch.linspace(-limit, limit, 4000)) < 0.04
    assert (torch.corrcoef(amounts.T) - torch.eye(4)).abs().max() < 0.06
    orders, counts = places.unique(dim=0, return_counts=True)
    assert len(orders) == 24 and counts.min() > 145 and counts.max() < 255  # 200 +- 4 sigma


def test_pointwise_changes_equal_torchvision():
    pixels = torch.arange(256, dtype=torch.uint8).repeat(6)[torch.randperm(1536)].view(2, 3, 16, 16)
    images = pixels / 255
    assert_close(augment.random_flip(images, 1), TF.hflip(images))
    assert_close(augment.random_grayscale(images, 1), TF.rgb_to_grayscale(images, 3))
    assert_close(augment.random_solarize(images, 1), TF.solarize(pixels, 128) / 255)
    expected = TF.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert_close(augment.normalize(images), expected)


@pytest.mark.parametrize("p", [0, 0.2, 0.8])
@pytest.mark.parametrize(
    "change",
    [
        augment.random_flip,
        augment.random_grayscale,
        augment.random_solarize,
        lambda x, p: augment.random_jitter(x, p, 0.4, 0.4, 0.2, 0.1),
    ],
)
def test_each_image_has_its_own_coin(change, p):
    images = torch.rand(1, 3, 8, 8).repeat(4000, 1, 1, 1)
    before = images.clone()
    changed = (change(images, p) != images).flatten(1).any(dim=1)
    assert changed.float().mean() == pytest.approx(p, abs=0.025 if p else 0)
    assert torch.equal(images, before)


@pytest.mark.parametrize("size", [8, 32])
def test_blur_equals_torchvision(size):
    images, sigmas = torch.rand(4, 3, size, size), [0.1, 0.7, 1.3, 2.0]
    expected = [TF.gaussian_blur(x, 13, sigma) for x, sigma in zip(images, sigmas, strict=True)]
    assert_close(augment.blur(images, torch.tensor(sigmas)), torch.stack(expected))


def test_blur_draws(monkeypatch):
    monkeypatch.setattr(augment, "blur", lambda x, sigmas: x + sigmas[:, None, None, None])
    sigmas = augment.random_blur(torch.zeros(8000, 1, 1, 1), p=0.5).flatten()
    assert (sigmas > 0).float().mean() == pytest.approx(0.5, abs=0.025)
    assert distance(sigmas[sigmas > 0], torch.linspace(0.1, 2, 4000)) < 0.04
