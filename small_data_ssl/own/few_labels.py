"""Scoring with a few labels for each class: probe.py --shots."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from small_data_ssl import scores
from small_data_ssl.cli import InputError
from small_data_ssl.images import Images, Splits, place_in_class
from small_data_ssl.own import check
from small_data_ssl.tables import Row

Embed = Callable[[Images], Tensor]  # images -> features (L, N, D), for L layers


class Guess(NamedTuple):
    labels: Tensor
    probabilities: Tensor


def logistic_regression(train: Tensor, labels: Tensor, test: Tensor, pool: str = "") -> Guess:
    """A classifier for few labels: scikit-learn's default, on standardised features.

    It minimises the summed cross-entropy plus half the squared weights. That has one minimum, so
    there is no rate or number of epochs to choose. `pool` names the kind of features.
    """
    spread, mean = torch.std_mean(train.double(), dim=0, correction=0)
    if pool in ("pca", "mirror"):  # a scale of its own would amplify each weak direction's noise
        spread[:] = spread.square().mean().sqrt()
    spread[spread <= 1e-6 * mean.abs()] = torch.inf  # a constant feature, but for rounding
    x, test = (train - mean) / spread, (test - mean) / spread
    classes, targets = labels.unique(return_inverse=True)
    weights = x.new_zeros(x.shape[1], len(classes), requires_grad=True)
    bias, size = x.new_zeros(len(classes), requires_grad=True), 1 + 5_000_000 // len(classes)
    penalty = 1 if len(classes) == 2 else 0.5  # two classes share one vector, half each

    def loss() -> Tensor:
        weights.grad = bias.grad = None
        (total := penalty * weights.square().sum() / len(x)).backward()
        # The images go in parts, because there may be thousands of classes.
        for part, truth in zip(x.split(size), targets.split(size), strict=True):
            error = F.cross_entropy(part @ weights + bias, truth, reduction="sum") / len(x)
            error.backward()
            total = total.detach() + error.detach()
        return total

    torch.optim.LBFGS(
        [weights, bias],
        max_iter=5000,
        tolerance_grad=1e-6,
        tolerance_change=1e-13,
        history_size=20,
        line_search_fn="strong_wolfe",
    ).step(loss)
    with torch.no_grad():
        best = [(part @ weights + bias).softmax(dim=1).max(dim=1) for part in test.split(size)]
    return Guess(classes[torch.cat([i for _, i in best])], torch.cat([p for p, _ in best]))


def draw_labels(train: Images, shots: int, orders: list[Tensor]) -> Tensor:
    """(draws, shots x classes) rows: the start of each class-balanced order of the images."""
    classes, sizes = train.labels.unique(return_counts=True)
    if shots > sizes.min():
        name = train.classes[int(classes[sizes.argmin()])]
        raise InputError(f"--shots {shots}, but the class {name} has {sizes.min()} training images")
    return torch.stack(orders)[:, : shots * len(classes)]


def cross_validate(x: Tensor, images: Images, shots: int, test: Images, pool: str) -> Row:
    """The same classifier, scored on five folds of some training images, whose features are x.

    Each class counts as much as it does in the test set. So the two scores differ only if the test
    images are unlike the training images of their classes.
    """
    families, folds = images.families.unique(return_inverse=True)
    if len(families) < 5:
        return {}
    is_right, labels = torch.zeros(len(images)), images.labels
    for held in (folds % 5 == fold for fold in range(5)):
        rows = (~held).nonzero().flatten()
        rows = rows[place_in_class(labels[rows])[0] < shots]
        guess = logistic_regression(x[rows], labels[rows], x[held], pool)
        is_right[held] = (guess.labels == labels[held]).float()
    count = len(images.classes)
    recall = labels.bincount(is_right, count) / labels.bincount(minlength=count).clamp(min=1)
    percent = 100 * recall[test.labels].mean()
    return {"cross_validated": f"{percent:.2f}", "cross_families": len(families)}


def score(
    pool: str,
    embed: Embed,
    splits: Splits,
    train: Images,
    test: Images,
    all_shots: Sequence[int],
    orders: list[Tensor],
) -> Iterator[Row]:
    """A row for each number of shots. Only the training images that it needs are encoded."""
    most, found = max(all_shots), check.findings(splits, train, test)
    draws = draw_labels(train, most, orders)
    checked = orders[0][: max(300, draws.shape[1] * 5 // 4)]  # these are cross-validated
    needed = torch.cat([draws.flatten(), checked]).unique()
    x, y = (embed(images)[0] for images in (train[needed], test))
    places, labels = torch.searchsorted(needed, draws.contiguous()), train.labels[needed]
    x_checked = x[torch.searchsorted(needed, checked)]
    for shots in dict.fromkeys(all_shots):
        drawn = places[:, : places.shape[1] * shots // most]
        guesses = torch.stack([logistic_regression(x[i], labels[i], y, pool).labels for i in drawn])
        percents = scores.accuracies(guesses.numpy(), test.labels.numpy())
        row: Row = {"test": test.identity(), "train": train.identity()} | found
        row |= cross_validate(x_checked, train[checked], shots, test, pool)
        row |= {"best": fmean(percents), "last": fmean(percents)}
        row |= {"train_images": drawn.shape[1], "test_images": len(test), "shots": shots}
        row["spread"] = f"{stdev(percents) if len(orders) > 1 else 0:.2f}"
        row |= scores.by_class(guesses.numpy(), test.labels.numpy(), test.classes)
        yield row | scores.by_part(guesses.numpy(), test.labels.numpy(), test.families.numpy())
