"""A score class by class, since plain accuracy hides a rare one."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from small_data_ssl.scoring.scores import Row

MOST_DRAWN = 60  # the confusions of more classes fit neither a figure nor a spreadsheet's cell


class History(list[float]):
    """Test accuracy in percent after each epoch, and the last epoch's predictions."""

    def __init__(self) -> None:
        self.terms: list[list[float]] = []  # in distillation, each epoch's two terms of the loss

    def loss_columns(self) -> Row:
        """Each term in the first epoch and in the last."""
        ends = {"first": self.terms[0], "last": self.terms[-1]} if self.terms else {}
        return {
            f"{name}_{end}": f"{value:.4g}"
            for end, values in ends.items()
            for name, value in zip(("cross_entropy", "distillation"), values, strict=True)
        }

    def record(self, predictions: Tensor, labels: Tensor) -> "History":
        self.predictions = predictions.cpu()
        self.append(100 * int((self.predictions == labels).sum()) / len(labels))
        return self

    def record_scores(self, scores: Tensor, labels: Tensor) -> None:
        if not scores.isfinite().all() or scores.abs().max() > 1e30:
            raise FloatingPointError("the classifier diverged; try a lower --lr")
        self.record(scores.argmax(dim=1), labels)


def by_class(predictions: Tensor, labels: Tensor, classes: Sequence[str]) -> Row:
    """The columns `balanced`, `recall` and `confusions`. Several draws may be joined end to end."""
    totals = labels.bincount(minlength=len(classes)).tolist()
    right = labels[predictions == labels].bincount(minlength=len(classes)).tolist()
    recall = {c: 100 * r / n for c, r, n in zip(classes, right, totals, strict=True) if n}
    row = {"balanced": f"{sum(recall.values()) / len(recall):.2f}"}
    row["recall"] = json.dumps({c: round(r, 2) for c, r in recall.items()}, ensure_ascii=False)
    if len(classes) <= MOST_DRAWN:
        counts = torch.bincount(labels * len(classes) + predictions, minlength=len(classes) ** 2)
        rows = dict(zip(classes, counts.view(len(classes), -1).tolist(), strict=True))
        row["confusions"] = json.dumps(rows, ensure_ascii=False, separators=(",", ":"))
    return row
