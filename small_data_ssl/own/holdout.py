"""Which images pretrain, which the monitor uses, and which score. No scored image has been seen.

A family of images (see copies.py) is never divided. Its number decides its side, so the order of
the files, and any new files, move no image across.
"""

import shlex
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from small_data_ssl.cli import InputError, note
from small_data_ssl.images import UNLABELLED, Images, Met, Splits, halves
from small_data_ssl.own import copies

OWN_TEST = "give the set a test/ folder, or a split column in the table of prepare.py --table"


def held_out(images: Images) -> Tensor:
    """A fifth of the families. If families are large, others are drawn until the split is fair."""
    usual = images.families % 5 == 0
    draws = (images.families % modulus % 5 == 0 for modulus in range(1001, 2000))
    return (
        usual if is_fair(images, usual) else next((x for x in draws if is_fair(images, x)), usual)
    )


def is_fair(images: Images, held: Tensor) -> bool:
    """Whether about a fifth is held out and, if the families are few, each class is on both sides.

    Where most images are families of their own, any draw is fair.
    """
    if (count := len(images.families.unique())) > 0.8 * len(images):
        return True
    if not 0.1 < held.double().mean() < 0.3:
        return False
    for label in set(images.labels.tolist()) - {UNLABELLED} if count < 100 else ():
        sides = held[rows := images.labels == label]
        if (sides.all() or not sides.any()) and len(images.families[rows].unique()) > 1:
            return False
    return True


def lacking(images: Images, others: Images) -> list[str]:
    """The classes that only the others have."""
    labels = set(others.labels.tolist()) - set(images.labels.tolist()) - {UNLABELLED}
    return [others.classes[label] for label in sorted(labels)]


def require_train(splits: Splits, name: str) -> None:
    if "train" not in splits:
        raise InputError(f"{name} has no readable training images")


def has_labels(splits: Splits, name: str) -> bool:
    return name in splits and len(splits[name].labelled()) > 0


def scored_split(splits: Splits) -> str | None:
    return next((split for split in ("test", "val") if has_labels(splits, split)), None)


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


def families_met(splits: Splits, met: list[Met]) -> tuple[Tensor, Tensor]:
    """The families that encoders have met: as the same files, and as pictures saved again."""
    parts = [images[~images.is_blank()] for images in splits.values()]  # a blank tells nothing
    keys, families = (torch.cat([vars(x)[name] for x in parts]) for name in ("keys", "families"))
    same = torch.isin(keys, torch.cat([keys[:0], *(x.keys for x in met)]))
    present = torch.cat([images.keys for images in splits.values()])
    theirs = [x.looks for x in met if len(x.looks) and not torch.isin(x.keys, present).all()]
    if not (theirs and parts[0].likeness):
        return families[same], families[:0]
    looks = np.vstack([np.unique(torch.cat(theirs), axis=0), *(x.looks() for x in parts)])
    count = len(looks) - len(keys)
    is_again = copies.joined(len(looks), copies.near_copies(looks))[count:] < count
    return families[same], families[torch.from_numpy(is_again) & ~same]


def divide(splits: Splits, met: list[Met] | None = None) -> tuple[Images, Images, Tensor]:
    """The labelled training images, the test images, and which of the latter are leaks."""
    same, again = families_met(splits, met or [])
    if scored := scored_split(splits):
        train, test = splits.get("trainval", splits["train"]).labelled(), splits[scored].labelled()
        used = [splits[split].families for split in {"train", "val"} & {*splits} - {scored}]
    else:
        images = splits["train"]
        held, used = held_out(images), []
        if torch.isin(images.families[held], again).double().mean() > 0.5:
            # Files that were saved again have new numbers, so hold out what no encoder has met.
            unmet = ~torch.isin(images.families, torch.cat([same, again]))
            held = unmet & (images.families % max(1, round(5 * int(unmet.sum()) / len(unmet))) == 0)
            held = held if held.any() else held_out(images)
        train, test = images[~held].labelled(), images[held].labelled()
    leaks = torch.isin(test.families, torch.cat([same, again, *used]))
    return train, test, leaks & (not test.is_published)


def for_probe(
    splits: Splits, name: str, met: Mapping[str, Met | None] = {}
) -> tuple[Images, Images]:
    """Labelled images to fit a classifier, and to score it.

    `met` has, for each encoder, the images that it was trained on, or None if they are unknown.
    """
    is_published, scored = labelled_train(splits, name).is_published, scored_split(splits)
    unknown = [encoder for encoder in met if met[encoder] is None]
    if unknown and scored != "test" and not is_published:
        raise InputError(
            f"{unknown[0]} does not record its training images, so they may include any of {name}."
            " Give the set a test/ folder of new images, or train again with --restart"
        )
    train, test, leaks = divide(splits, [x for x in met.values() if x and not is_published])
    leaked = int(leaks.sum())
    what = f"{leaked} of its {len(test)} test images, or their copies or groups, were seen"
    if len(test) - leaked < min(10, leaked):
        again = "train again on the labelled set with --restart, which holds out the test images"
        listed = "replace those images, which prepare.py --table lists"
        way = listed if divide(splits)[2].sum() == leaked else again
        raise InputError(f"{name} cannot be scored: {what} in training. To go on, {way}")
    if not scored:
        pool, few = splits["train"], min(len(x.labels.unique()) for x in (train, test)) < 2
        if few or not is_fair(pool, held_out(pool)):
            what = f"{len(pool.families.unique())} patients, groups or unrelated pictures"
            raise InputError(
                f"{name} has {what}: too few to hold out a fifth with every class. To choose the "
                f"test images, {OWN_TEST}. If the groups are wrong, give --group-column"
            )
        note(
            f"{name} has no test split: holding out {len(test)} of {len(train) + len(test)} images"
        )
    if leaked:
        note(f"{name}: {what} in training, such as {test[leaks].names[0]}; they are left out")
    if (missing := lacking(test := test[~leaks], train)) and not is_published:
        note(f"warning: the test images of {name} lack classes, such as {missing[0]}")
    return train, test


def labelled_train(splits: Splits, name: str) -> Images:
    require_train(splits, name)
    train = splits.get("trainval", splits["train"]).labelled()
    if not len(train):
        table = f"python prepare.py {shlex.quote(name)} --table labels.csv"
        way = f"Write a table with `{table}`, fill it in, and give it as --data"
        raise InputError(train.advice or f"{name} has no labels. {way}")
    if len(train.labels.unique()) == 1:
        only = train.classes[int(train.labels[0])]
        raise InputError(f"{name}: train has only one class, {only}; a probe needs two or more")
    return train
