"""Which images pretrain, which the monitor uses, and which score. No scored image has been seen.

An image's *family* is itself, its copies and near copies, and the rest of its group, such as a
patient's scans. A family's number comes from its content or its group's name, and that number
alone decides its side. So labels, order and other files move no image across.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from small_data_ssl.cli import InputError, note
from small_data_ssl.disk import digest
from small_data_ssl.images import UNLABELLED, Images, Splits, halves

WINDOW = 2000  # an image is compared with at least so many that are next to it in brightness


def near_copies(thumbnails: np.ndarray) -> list[list[int]]:
    """Thumbnails (N, 16, 16, 3) -> the pairs that are one picture: mirrored, turned or saved again.

    Such a pair differs by little of its own contrast. It is also far closer than its neighbours
    are, which pictures from one fixed camera, all much alike, are not.
    """
    pixels, k = torch.from_numpy(thumbnails).double().nan_to_num(0, 0, 0), torch.arange(16).double()
    dct = torch.nn.functional.normalize(torch.cos(torch.pi * k[:, None] * (k + 0.5) / 16), dim=1)
    waves = (dct @ (pixels @ pixels.new_tensor([0.299, 0.587, 0.114])) @ dct.T).abs()  # no signs,
    waves = torch.where(k[:, None] < k, waves.maximum(waves.mT), waves.minimum(waves.mT))  # no axes
    x = torch.cat([waves.flatten(1)[:, 1:], 9 * pixels.mean(dim=(1, 2))], dim=1)  # and the colour
    order, pairs = waves[:, 0, 0].argsort(stable=True), []
    for start in range(0, len(x), WINDOW):
        own, others = order[start:][:WINDOW], order[max(0, start - WINDOW) : start + 2 * WINDOW]
        distances, nearest = torch.cdist(x[own], x[others]).topk(min(32, len(x)), largest=False)
        most = torch.minimum(x[own, :-3].norm(dim=1) / 5, distances[:, -1] / 3)
        i, j = (distances <= (most + 1e-6 * x[own].norm(dim=1))[:, None]).nonzero().T
        pairs += torch.stack([own[i], others[nearest[i, j]]], dim=1).tolist()
    return [pair for pair in pairs if pair[0] != pair[1]]


def families(keys: list[int], copies: list[list[int]], groups: Sequence[str | None]) -> Tensor:
    """Each image's family: the least number among its groups or, if it has none, its contents."""
    ranks = [
        (0, int(digest(g), 16)) if g else (1, key) for key, g in zip(keys, groups, strict=True)
    ]
    parent: dict[tuple[int, int], tuple[int, int]] = {}

    def root(rank: tuple[int, int]) -> tuple[int, int]:
        while rank in parent:
            parent[rank] = parent.get(parent[rank], parent[rank])  # shortens the way for next time
            rank = parent[rank]
        return rank

    for i, j in copies:
        low, high = sorted((root(ranks[i]), root(ranks[j])))
        if low != high:
            parent[high] = low
    return torch.tensor([root(rank)[1] for rank in ranks])


def held_out(images: Images) -> Tensor:
    """A fifth of the families."""
    return images.families % 5 == 0


def require_train(splits: Splits, name: str) -> None:
    if "train" not in splits:
        raise InputError(f"{name} has no readable training images")


def has_labels(splits: Splits, name: str) -> bool:
    return name in splits and len(splits[name].labelled()) > 0


def for_pretraining(splits: Splits, name: str) -> tuple[Images, Images]:
    """The images to train on, and labelled ones for the kNN, which may choose the checkpoint."""
    require_train(splits, name)
    train, has_val = splits["train"], has_labels(splits, "val")
    if len(train.labelled().labels.unique()) == 1:  # one class gives kNN nothing to tell apart
        train, has_val = replace(train, labels=torch.full_like(train.labels, UNLABELLED)), False
    if has_val and (has_labels(splits, "test") or train.is_published):
        return train, splits["val"].labelled()
    is_scored_later = train.advice and not splits.keys() & {"val", "test"}  # one label at a time
    if is_scored_later or len(train.labelled()) and not (has_val or has_labels(splits, "test")):
        train = train[~held_out(train)]
    return train, train.labelled()  # the loss never sees these labels


def for_monitor(splits: Splits, name: str) -> tuple[Images, Images]:
    """The reference and the queries of --monitor. No probe tests on any of them."""
    train = for_pretraining(splits, name)[0].labelled()
    reference, queries = (train, splits["val"]) if "trainval" in splits else halves(train)
    if not len(queries):
        raise InputError(f"{name} has too few labelled images for kNN; it needs class folders")
    return reference, queries


def for_probe(
    splits: Splits, name: str, seen: Mapping[str, Tensor | None] = {}
) -> tuple[Images, Images]:
    """Labelled images to fit a classifier, and to score it.

    `seen` has, for each encoder, the keys of the images that it met, or None if they are unknown.
    """
    train = labelled_train(splits, name)
    if scored := next((split for split in ("test", "val") if has_labels(splits, split)), None):
        test, others = splits[scored].labelled(), [splits[s] for s in {"train", "val"} & {*splits}]
        used = torch.cat([images.families for images in others if images is not splits[scored]])
    else:
        held = held_out(splits["train"])
        used = splits["train"].families[~held]
        train, test = (splits["train"][side].labelled() for side in (~held, held))
        count = len(train) + len(test)
        note(f"{name} has no test split: holding out {len(test)} of {count} images")
    if test.is_published:
        return train, test
    for encoder, keys in seen.items():
        if keys is None and scored != "test":
            raise InputError(
                f"{encoder} does not record which images it met, so it may have met any of {name}."
                " Give the set a test/ folder of new images, or train again with --restart"
            )
        if keys is not None:
            met = [images.families[torch.isin(images.keys, keys)] for images in splits.values()]
            used = torch.cat([used, *met])
    leaks = torch.isin(test.families, used)
    leaked = int(leaks.sum())
    what = f"{leaked} of its {len(test)} test images, or their copies or groups, were seen"
    if len(test) - leaked < min(10, leaked):
        raise InputError(f"{name} cannot be scored: {what} in training")
    if not len(test) or len(train.labels.unique()) < 2:
        raise InputError(f"{name} has too few images or groups to hold a fifth out; give it test/")
    if leaked:
        note(f"{name}: {what} in training, such as {test[leaks].names[0]}; they are left out")
    return train, test[~leaks]


def labelled_train(splits: Splits, name: str) -> Images:
    require_train(splits, name)
    train = splits.get("trainval", splits["train"]).labelled()
    if not len(train):
        usual = f"{name} has no labels; a probe needs class folders or a label table"
        raise InputError(train.advice or usual)
    if len(train.labels.unique()) == 1:
        only = train.classes[int(train.labels[0])]
        raise InputError(f"{name}: train has only one class, {only}; a probe needs two or more")
    return train
