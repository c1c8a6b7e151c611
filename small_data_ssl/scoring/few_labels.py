"""probe.py --shots and --predict: a logistic regression, fitted until it converges."""

import argparse
from collections.abc import Callable, Iterator
from statistics import fmean, stdev
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from small_data_ssl.images import sources
from small_data_ssl.images.labels import PREDICTIONS
from small_data_ssl.images.store import Images, Reading
from small_data_ssl.plumbing import InputError, note, read_csv, write_csv
from small_data_ssl.scoring.classes import History, by_class
from small_data_ssl.scoring.reports import full_name
from small_data_ssl.scoring.scores import Row


def logistic_regression(x: Tensor, labels: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Fits (N, D) features. Returns a function from features to their labels and probabilities.

    It minimises the summed cross-entropy plus half the squared weights, on standardised features:
    scikit-learn's default. That has one minimum, so there is no rate or number of epochs to choose.
    """
    spread, mean = torch.std_mean(x.double(), dim=0, correction=0)
    spread[spread <= 1e-6 * mean.abs()] = torch.inf  # a constant feature, but for rounding
    x = (x - mean) / spread
    classes, targets = labels.unique(return_inverse=True)
    weights = x.new_zeros(x.shape[1], len(classes), requires_grad=True)
    bias = x.new_zeros(len(classes), requires_grad=True)
    penalty = 1 if len(classes) == 2 else 0.5  # two classes share one vector, half each
    opt = torch.optim.LBFGS(
        [weights, bias],
        max_iter=5000,
        tolerance_grad=1e-6,
        tolerance_change=1e-13,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        opt.zero_grad()
        value = F.cross_entropy(
            x @ weights + bias, targets
        ) + penalty * weights.square().sum() / len(x)
        value.backward()
        return value.detach()

    opt.step(loss)

    @torch.no_grad()
    def classify(new: Tensor) -> tuple[Tensor, Tensor]:
        probability, best = ((new - mean) / spread @ weights + bias).softmax(dim=1).max(dim=1)
        return classes[best], probability

    return classify


def draws(train: Images, shots: int, count: int) -> Tensor:
    """(count, shots x classes) rows. They depend on the labels alone; fewer shots come first."""
    classes, sizes = train.labels.unique(return_counts=True)
    if shots > sizes.min():
        name = train.classes[int(classes[sizes.argmin()])]
        raise InputError(f"--shots {shots}, but the class {name} has {sizes.min()} training images")
    orders = [common.nested_order(train.labels, seed) for seed in range(count)]
    return torch.stack(orders)[:, : shots * len(classes)]


def score(candidate: Any, train: Images, test: Images, args: argparse.Namespace) -> Iterator[Row]:
    """A row for each number of shots. Only the images that some draw takes are encoded."""
    candidate.use_pool(None)
    needed, places = draws(train, max(args.shots), args.draws).unique(return_inverse=True)
    x, labels = candidate.features(train[needed], "drawn")[:, 0], train.labels[needed]
    x_test = candidate.features(test, "test")[:, 0]
    for shots in dict.fromkeys(args.shots):
        accuracies, predictions = History(), []
        for rows in places[:, : places.shape[1] * shots // max(args.shots)]:
            predictions.append(logistic_regression(x[rows], labels[rows])(x_test)[0])
            accuracies.record(predictions[-1], test.labels)
        row = {"protocol": full_name("logistic", {"shots": shots, "draws": args.draws}, args)}
        row |= {"pool": candidate.encoder.pool, "teacher": "", "layer": ""}
        spread = stdev(accuracies) if args.draws > 1 else 0
        yield row | {
            "best": fmean(accuracies),
            "last": fmean(accuracies),
            "train_images": len(rows),
            "test_images": len(test),
            "shots": shots,
            "spread": f"{spread:.2f}",
            **by_class(torch.cat(predictions), test.labels.repeat(args.draws), test.classes),
        }


def predict(candidate: Any, args: argparse.Namespace) -> None:
    """Fit all labelled training images, and label every image below --predict."""
    if args.out.exists() and args.out.stat().st_size:
        rows = read_csv(args.out, PREDICTIONS, "a table of predictions, so choose another --out")
        if rows and len(rows[0]) > len(PREDICTIONS):
            raise InputError(
                f"{args.out} has gained columns, which would be lost; choose another --out"
            )
    how = Reading(args.label_column, args.bands)
    splits = sources.one_task(args.data, candidate.size, args.cache, how)
    train = sources.labelled_train(splits, args.data)
    how = how._replace(scales=train.scales)  # or a dim set of images would be brightened
    new = sources.for_prediction(args.predict, candidate.size, args.cache, how)
    if new.scales.keys() - train.scales.keys():
        note(
            f"warning: {args.data} has no images of that depth, so these have a scale of their own"
        )
    candidate.encoder.to(args.device)
    candidate.use_pool(None)
    classify = logistic_regression(candidate.features(train, "train")[:, 0], train.labels)
    labels, probabilities = classify(candidate.features(new, "new")[:, 0])
    rows = [
        {"file": name, "label": train.classes[label], "confidence": f"{probability:.4f}"}
        for name, label, probability in zip(
            new.names, labels.tolist(), probabilities.tolist(), strict=True
        )
    ]
    write_csv(args.out, rows)
    note(f"labels for {len(rows)} images written to {args.out}")
