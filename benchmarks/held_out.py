"""A score to choose a recipe by, which leaves the validation images for the result.

Of a run's source, take the training images that a larger run would come to last. Each is labelled
by the vote of its 20 nearest among the others. With --loss, the run's own loss is read on its own
images and on as many of those: the gap is what it has learned by heart.

    python -m benchmarks.held_out runs/*/final.pt
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from small_data_ssl import run_folder, scripts
from small_data_ssl.cli import InputError, Parser, bounded, launch
from small_data_ssl.images.store import Images


def leave_one_out_knn(x: Tensor, labels: Tensor, k: int = 20) -> float:
    x = x - x.mean(dim=0)
    nearest = torch.cdist(x, x).fill_diagonal_(torch.inf).topk(k, largest=False).indices
    votes = F.one_hot(labels[nearest]).sum(dim=1).argmax(dim=1)
    return 100 * int((votes == labels).sum()) / len(labels)


def unseen_images(path: Path, count: int) -> Images:
    names = ("n", "seed", "data", "cache", "image_size", "label_column", "bands", "group_column")
    settings = (saved := run_folder.load(path))["config"]
    cfg = common.Config(**{name: x for name, x in settings.items() if name in names})
    images, _ = common.subset(replace(cfg, n=None), by_place=not saved["code"])
    unseen = torch.arange(len(images))[cfg.n :]
    if len(unseen) < count:
        raise InputError(f"{path} left only {len(unseen)} training images unseen, not {count}")
    return images[unseen[-count:]]


def score(path: Path, count: int) -> float:
    images = unseen_images(path, count)
    return leave_one_out_knn(common.features(common.load_encoder(path), images), images.labels)


@torch.no_grad()
def losses(path: Path) -> list[float]:
    """On the run's images and on unseen ones, with the same random draws for both."""
    saved = run_folder.load(path)
    model, cfg = scripts.rebuild(saved)
    own = common.training_images(saved)
    size, means = min(cfg.batch_size, len(own)), []
    for images in (own, unseen_images(path, len(own))):
        torch.manual_seed(0)
        batches = torch.randperm(len(own) // size * size).split(size)
        means.append(fmean(model(*model.views(images[i].pixels / 255)).item() for i in batches))
    return means


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--count", type=bounded(int, 21), default=10_000, help="images to score on")
    parser.add_argument("--loss", action="store_true", help="print the two losses, and not the kNN")
    args = parser.parse_args()
    for path in args.checkpoints:
        figures = losses(path) if args.loss else [score(path, args.count)]
        print(*(f"{figure:.2f}" for figure in figures), path)


if __name__ == "__main__":
    launch(main)
