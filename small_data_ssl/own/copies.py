"""Finding the images that are one picture, and the families that copies and groups form.

An image's *family* is itself, its copies and near copies, and the rest of its group, such as a
patient's scans. A family's number comes from its content, or from its group's name.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from small_data_ssl.disk import digest
from small_data_ssl.images import Likeness
from small_data_ssl.own.table import BETWEEN_GROUPS

WINDOW = 2000  # an image is compared with at least so many that are next to it in brightness
WIDTH = 3 + 255  # of a look
GREY = np.array([0.299, 0.587, 0.114])


def looks_of(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Thumbnails (16, 16, 3) -> (N, WIDTH): the mean colour, and then the strength of each wave.

    The waves are the cosine transform's, from coarse to fine. They lose their signs and their
    axes, so that a mirrored or turned picture has the same look.
    """
    pixels = np.nan_to_num(np.array(thumbnails, float), posinf=0, neginf=0).reshape(-1, 16, 16, 3)
    pixels, k = pixels.clip(-1e30, 1e30), np.arange(16)
    dct = np.cos(np.pi * k[:, None] * (k + 0.5) / 16)
    dct /= np.linalg.norm(dct, axis=1, keepdims=True)
    waves = np.abs(dct @ (pixels @ GREY) @ dct.T)
    pair = np.stack([waves, waves.swapaxes(1, 2)])
    waves = np.where(k[:, None] < k, pair.max(axis=0), pair.min(axis=0)).reshape(-1, 256)
    coarse_first = np.maximum(k[:, None], k).ravel().argsort(kind="stable")[1:]
    return np.hstack([9 * pixels.mean(axis=(1, 2)), waves[:, coarse_first]]).astype(np.float32)


def near_copies(looks: np.ndarray) -> Iterator[np.ndarray]:
    """For each image that has copies, the indices of it and of them.

    A copy differs by under a fifth of the picture's contrast. It is also three times as close as
    the picture's other neighbours are. That keeps apart the pictures of one fixed camera.
    """
    order = np.abs(looks[:, :3] @ GREY).argsort(kind="stable")
    sample = torch.tensor(looks[order[:: 1 + len(order) // 200]]).double()
    for start in range(0, len(order), WINDOW):
        window = order[max(0, start - WINDOW) : start + 2 * WINDOW]
        others = torch.tensor(looks[window]).double()
        for x in torch.tensor(looks[order[start : start + WINDOW]]).double().split(250):
            distances, rounding = torch.cdist(x, others), 1e-6 * x.norm(dim=1)
            most = x[:, 3:].norm(dim=1) / 5 + rounding
            rows = (distances <= most[:, None]).count_nonzero(dim=1) > 1  # itself is one
            near, far = distances[rows].numpy(), torch.cdist(x[rows], sample).numpy()
            limits = np.minimum(
                most[rows].numpy(), background(near, far) / 3 + rounding[rows].numpy()
            )
            yield from (window[row] for row in near <= limits[:, None] if row.sum() > 1)


def background(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """How far each image is from neighbours that are not its copies.

    That is usually the distance of its 32nd neighbour. In a larger family, that neighbour is a
    copy too, and the distances jump threefold where the family ends. `far` has the distances to
    a sample of the whole set. It shows that end even if the family fills the window.
    """
    usual = np.quantile(far, 0.75, axis=1, keepdims=True)  # most of a set is never one family
    beyond = np.where(far > near.max(axis=1, keepdims=True), far, np.inf)
    distances = np.sort(np.hstack([near, beyond]).astype(np.float32), axis=1)
    inner, outer = distances[:, 16:-16], np.minimum(distances[:, 32:], usual.astype(np.float32))
    jumps = np.where(outer > 3 * inner, outer, 0).max(axis=1, initial=0)
    return np.maximum(distances[:, min(31, near.shape[1] - 1)], jumps)


def joined(count: int, sets: Iterable[np.ndarray]) -> np.ndarray:
    """For each of `count` items, the first item that a chain of overlapping sets ties it to."""
    parent = np.arange(count)

    def roots(items: np.ndarray) -> np.ndarray:
        while (parent[items] != items).any():
            items = parent[items]
        return items

    for members in sets:
        found = roots(members)
        parent[found] = parent[members] = found.min()
    return roots(np.arange(count))


def search(looks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the index of its first copy, and whether it is blank."""
    contrast = np.sqrt(np.einsum("ij,ij->i", looks[:, 3:], looks[:, 3:], dtype=float))
    return joined(len(looks), near_copies(looks)), contrast.round(9) < np.quantile(
        contrast, 0.9
    ) / 50


def families(keys: list[int], likeness: Likeness, groups: list[str]) -> Tensor:
    """Each image's family: the least number among its groups or, if it has none, its contents."""
    sets: dict[int | str, list[int]] = defaultdict(list)
    for i, (first, group) in enumerate(zip(likeness.first_copy.tolist(), groups, strict=True)):
        if not (group and likeness.is_blank[i]):  # two patients with a black slice are not one
            sets[first].append(i)
        for name in group.split(BETWEEN_GROUPS) if group else ():
            sets[name].append(i)
    roots = joined(len(keys), (np.array(s) for s in sets.values() if len(s) > 1)).tolist()
    least: dict[int, tuple[int, int]] = {}
    for root, key, group in zip(roots, keys, groups, strict=True):
        rank = (0, int(digest(group.split(BETWEEN_GROUPS)[0]), 16)) if group else (1, key)
        least[root] = min(rank, least.get(root, rank))
    return torch.tensor([least[root][1] for root in roots])
