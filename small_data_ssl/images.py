"""`Images`: a choice among a source's decoded images, and the ways to divide one."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from small_data_ssl import machine
from small_data_ssl.disk import digest

UNLABELLED = -1
LOOK = 38  # so many numbers describe a picture coarsely, whatever file it is saved in


class Reading(NamedTuple):
    """How to read a source. The last four fields settle what its files leave open."""

    size: int  # pixels a side
    cache: Path
    label_column: str | None = None
    bands: str | None = None  # such as "3,2,1"
    group_column: str | None = None
    scales: dict[str, Any] | None = None  # another source's, for images of more than 8 bits


class Likeness(NamedTuple):
    """What own/copies.py found, for every row of a store."""

    looks: np.ndarray  # (all, LOOK)
    first_copy: np.ndarray  # (all,), the first row that shows the same picture
    is_blank: np.ndarray  # (all,)


class Met(NamedTuple):
    """The images that an encoder was trained on."""

    keys: Tensor = torch.zeros(0, dtype=torch.int64)
    looks: Tensor = torch.zeros(0, LOOK)


@dataclass
class Images:
    """Some of a source's images. Choosing among them copies no pixels, so any size fits."""

    store: Any  # (all, 3, S, S), uint8: a memory-mapped array, or a tensor on a GPU
    rows: Tensor  # (N,), which of the store's these are
    labels: Tensor  # (N,), a class index or UNLABELLED
    names: np.ndarray  # (N,), paths within the source
    keys: Tensor  # (N,), a number for each file's content, whatever its name or decoded size
    families: Tensor  # (N,), equal for images that must stay on one side of a split
    classes: Sequence[str] = ()  # the names that the labels index
    scales: dict[str, Any] = field(default_factory=dict)  # how deep images became bytes
    original: Any = None  # a name -> its RGB image, at the size that it came in
    is_published: bool = False  # of the papers' own sets, whose splits stay as they are
    advice: str = ""  # if images have several labels: how a probe can score one
    likeness: Likeness | None = None  # only for a user's own set, and only in its first store

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Tensor) -> "Images":
        chosen = {name: vars(self)[name][which] for name in ("rows", "labels", "keys", "families")}
        return replace(self, names=self.names[which.numpy()], **chosen)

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
        return self.stored_in(self.pixels.to(device))

    def reread(self, transform: Callable[[Any], Tensor], size: int) -> "Images":
        """The same images, but from their own files and through `transform`, past the cache."""
        return self.stored_in(Originals(self, transform, size))

    def stored_in(self, store: Any) -> "Images":
        return replace(self, store=store, rows=torch.arange(len(self)), likeness=None)

    def looks(self) -> Tensor:
        return (
            torch.tensor(self.likeness.looks[self.rows.numpy()]) if self.likeness else Met().looks
        )

    def is_blank(self) -> Tensor:
        known = self.likeness
        return torch.tensor(known.is_blank[self.rows.numpy()]) if known else self.rows < 0

    def fingerprint(self) -> int:
        """The pixels' CRC-32. Past 2 GB, that of an evenly spaced sample."""
        crc, stride = 0, 1 + math.prod(self.shape) // 2**31
        for pixels in self[torch.arange(0, len(self), stride)].split(100):
            crc = zlib.crc32(pixels.cpu().numpy().data, crc)
        return crc

    def identity(self) -> str:
        """A checksum of the files and their labels, whatever their order and decoded size."""
        return digest(sorted(zip(self.keys.tolist(), self.labels.tolist(), strict=True)))

    def files(self) -> str:
        """A checksum of the files alone."""
        return digest(self.keys.sort().values.tolist())

    def labelled(self) -> "Images":
        known = self.labels != UNLABELLED
        return self if known.all() else self[known]


Splits = dict[str, Images]


class RunImages(NamedTuple):
    pool: Images  # all that it may draw from
    train: Images
    monitored: list[tuple[Images, Images]]  # references and queries: its own, then --monitor's
    monitored_files: str  # a checksum of the files that those were chosen from, by their labels

    def to(self, device: torch.device) -> "RunImages":
        monitored = [(known.to(device), asked.to(device)) for known, asked in self.monitored]
        return self._replace(train=self.train.to(device), monitored=monitored)


class Originals:
    """A store that reads each image when it is asked for."""

    def __init__(self, images: Images, transform: Callable[[Any], Tensor], size: int) -> None:
        self.images, self.transform, self.shape = images, transform, (len(images), 3, size, size)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        originals = map(self.images.original, self.images.names[rows])
        return np.stack([self.transform(image).numpy() for image in originals])


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:7], "big")


def square(image: Image.Image, size: int) -> np.ndarray:
    """An RGB image of any shape -> (3, size, size)."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def place_in_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each image: how many of its class come before it, and how many its class has."""
    _, group, sizes = labels.unique(return_inverse=True, return_counts=True)
    return group.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[group], sizes[group]


def halves(images: Images, most: int = 10_000) -> tuple[Images, Images]:
    """kNN's reference and queries: the first and second half of each class, `most` in all."""
    place, size = place_in_class(images.labels)
    size = size.clamp(max=max(2, most // max(1, len(images.labels.unique()))))
    first = place < (size + 1) // 2
    return images[first], images[~first & (place < size)]
