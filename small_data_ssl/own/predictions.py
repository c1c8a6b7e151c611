"""In place of a score: probe.py --export writes features, and --predict labels new images."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from zipfile import is_zipfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from small_data_ssl import tables
from small_data_ssl.cli import InputError, note
from small_data_ssl.data import one_task
from small_data_ssl.disk import atomic
from small_data_ssl.images import Images, Reading, Splits
from small_data_ssl.own import cache, files, holdout, outputs
from small_data_ssl.own.few_labels import Embed, logistic_regression
from small_data_ssl.own.table import Entry, Layout
from small_data_ssl.tables import Row

EXPORTED = {"features", "names", "labels", "splits", "tasks", "classes"}

Embedder = Callable[[Images], tuple[str, Embed]]  # some encoders are first fitted to these images


def export(embedder: Embedder, tasks: Iterable[tuple[str, Splits]], path: Path) -> None:
    """Every image's feature, with its name, split and label, as a file that numpy.load reads."""
    if path.exists() and not (is_zipfile(path) and set(np.load(path).files) == EXPORTED):
        raise InputError(f"{path} is no export of ours, and would be lost; choose another --export")
    columns, classes = defaultdict(list), []
    for task, splits in tasks:
        splits.pop("trainval", None)  # VTAB's list of train and val together
        _, embed = embedder(splits.get("train") or [*splits.values()][0])
        for split, images in splits.items():
            classes.append(images.classes)
            x = embed(images).transpose(0, 1).squeeze(1)
            columns["features"].append(x.numpy())
            columns["names"].append(images.names.astype(str))
            columns["labels"].append(images.labels.numpy())
            columns["splits"].append(np.full(len(images), split))
            columns["tasks"].append(np.full(len(images), task))
    arrays: Row = {name: np.concatenate(parts) for name, parts in columns.items()}
    with atomic(path) as partial, open(partial, "wb") as file:
        np.savez(file, classes=np.array(max(classes, key=len), dtype=str), **arrays)
    note(f"features of {len(arrays['names'])} images written to {path}")


def calibrated(probabilities: Tensor, held: Tensor, is_right: Tensor) -> Tensor:
    """How often such a guess is right: Platt's sigmoid, fitted to guesses of held-out labels."""
    right, wrong = is_right.sum(), (~is_right).sum()
    targets = torch.where(is_right, (right + 1) / (right + 2), 1 / (wrong + 2)).double()
    line = torch.zeros(2, dtype=torch.float64, requires_grad=True)

    def logit(p: Tensor) -> Tensor:  # the slope is positive, so the guesses keep their order
        return line[0].exp() * p.logit(1e-6) + line[1]

    def loss() -> Tensor:
        line.grad = None
        (error := F.binary_cross_entropy_with_logits(logit(held), targets)).backward()
        return error

    torch.optim.LBFGS([line], max_iter=100, line_search_fn="strong_wolfe").step(loss)
    return logit(probabilities).detach().sigmoid()


def predict(embedder: Embedder, source: str, how: Reading, folder: Path, out: Path) -> None:
    """Fit all labelled training images, and label every image below the folder."""
    outputs.require_replaceable(out, "--out")
    if not folder.is_dir():
        raise InputError(f"--predict takes a folder of images, which {folder} is not")
    train = holdout.labelled_train(one_task(source, how), source)
    names = files.all_files(folder := folder.resolve())
    entries = [Entry(n, "", "new", "", "" if files.is_image(n) else "not an image") for n in names]
    how = how._replace(scales=train.scales)  # or a dim set of images would be brightened
    new = cache.load(Layout(folder, "images to label", entries), how)["new"]
    if new.scales.keys() - train.scales.keys():
        note(f"warning: {source} has no images of that depth, so these have a scale of their own")
    pool, embed = embedder(train)
    x, y = (embed(images)[0] for images in (train, new))
    folds = train.families.unique(return_inverse=True)[1] % 5
    if not folds.any():
        raise InputError(f"{source} is one group, so no confidence can be measured")
    held = [folds == fold for fold in folds.unique()]
    tried = [logistic_regression(x[~rows], train.labels[~rows], x[rows], pool) for rows in held]
    labels, sureness = map(torch.cat, zip(*tried, strict=True))
    is_right = labels == torch.cat([train.labels[rows] for rows in held])
    print(f"{100 * is_right.double().mean():.1f}% of the labels are right in cross-validation")
    labels, probabilities = logistic_regression(x, train.labels, y, pool)
    guesses = zip(new.names, labels, calibrated(probabilities, sureness, is_right), strict=True)
    rows = [{"file": n, "label": train.classes[c], "confidence": f"{p:.4f}"} for n, c, p in guesses]
    tables.write_csv(out, rows)
    outputs.sign(out)
    note(f"labels for {len(rows)} images written to {out}")
