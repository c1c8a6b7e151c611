"""`Images`: a choice among a source's decoded images, and the ways to divide one."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from small_data_ssl import machine
from small_data_ssl.plumbing import note

UNLABELLED = -1


@dataclass
class Images:
    """Some of a source's images. Choosing among them copies no pixels, so any size fits."""

    store: np.ndarray | Tensor  # (all, 3, S, S), uint8: memory-mapped, or on a GPU
    rows: Tensor  # (N,), which of the store's these are
    labels: Tensor  # (N,), a class index or UNLABELLED
    names: np.ndarray  # (N,), paths within the source

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Tensor) -> "Images":
        return Images(self.store, self.rows[which], self.labels[which], self.names[which.numpy()])

    @property
    def pixels(self) -> Tensor:
        """(N, 3, S, S), uint8: a copy, on the store's device."""
        if isinstance(self.store, Tensor):
            return self.store[machine.send(self.rows, self.store.device)]
        return torch.from_numpy(self.store[self.rows.numpy()])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.store.shape[1:]

    def split(self, size: int) -> Iterator[Tensor]:
        """The pixels, `size` images at a time."""
        return (self[part].pixels for part in torch.arange(len(self)).split(size))

    def to(self, device: torch.device) -> "Images":
        """On the device if there is room. Otherwise they stay, and go there batch by batch."""
        if not 0 < math.prod(self.shape) <= machine.room_for_images(device):
            return self
        return Images(self.pixels.to(device), torch.arange(len(self)), self.labels, self.names)

    def fingerprint(self) -> int:
        """The pixels' CRC-32. Past 2 GB, that of an evenly spaced sample."""
        crc, stride = 0, 1 + math.prod(self.shape) // 2**31
        for pixels in self[torch.arange(0, len(self), stride)].split(100):
            crc = zlib.crc32(pixels.cpu().numpy().data, crc)
        return crc

    def labelled(self) -> "Images":
        known = self.labels != UNLABELLED
        return self if known.all() else self[known]


def place_in_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each image: how many of its class come before it, and how many its class has."""
    _, group, sizes = labels.unique(return_inverse=True, return_counts=True)
    return group.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[group], sizes[group]


def hold_out(images: Images) -> tuple[Images, Images]:
    """Every fifth image of each class, up to 50 of it, becomes validation data."""
    place, _ = place_in_class(images.labels)
    held = (place % 5 == 4) & (place < 250) & (images.labels != UNLABELLED)
    if not held.any():
        return images, images[held]
    note(f"no labelled validation split: holding out {int(held.sum())} of {len(images)} images")
    return images[~held], images[held]


def halves(images: Images, most: int = 10_000) -> tuple[Images, Images]:
    """kNN's reference and queries: the first and second half of each class, `most` in all."""
    place, size = place_in_class(images.labels)
    size = size.clamp(max=max(2, most // max(1, len(images.labels.unique()))))
    first = place < (size + 1) // 2
    return images[first], images[~first & (place < size)]
