"""A score to choose a recipe by, which leaves the validation images for the result.

Of a run's source, take the training images that a larger run would come to last. Each is labelled
by the vote of its 20 nearest among the others.

    python -m benchmarks.held_out runs/*/final.pt
"""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from small_data_ssl.plumbing import InputError, Parser, bounded, launch
from small_data_ssl.training import checkpoints


def leave_one_out_knn(x: Tensor, labels: Tensor, k: int = 20) -> float:
    x = x - x.mean(dim=0)
    nearest = torch.cdist(x, x).fill_diagonal_(torch.inf).topk(k, largest=False).indices
    votes = F.one_hot(labels[nearest]).sum(dim=1).argmax(dim=1)
    return 100 * int((votes == labels).sum()) / len(labels)


def score(path: Path, count: int) -> float:
    saved = checkpoints.load(path)
    names = ("n", "seed", "data", "cache", "image_size", "label_column", "bands")
    cfg = common.Config(**{name: x for name, x in saved["config"].items() if name in names})
    images, _ = common.subset(replace(cfg, n=None))
    unseen = torch.arange(len(images))[cfg.n :]
    if len(unseen) < count:
        raise InputError(f"{path} left only {len(unseen)} training images unseen, not {count}")
    images = images[unseen[-count:]]
    return leave_one_out_knn(common.features(common.load_encoder(saved), images), images.labels)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--count", type=bounded(int, 21), default=10_000, help="images to score on")
    args = parser.parse_args()
    for path in args.checkpoints:
        print(f"{score(path, args.count):.2f} {path}")


if __name__ == "__main__":
    launch(main)
