"""Nested subsets, and the validation splits that are cut from labelled images."""

import hashlib
import random

import pytest
import torch

import common
from small_data_ssl.images import Images, halves


@pytest.mark.parametrize(
    ("seed", "start", "sha256"),
    [
        (
            42,
            [28363, 37888, 95468],
            "be83c4162cfff11f59c71b6ec671aa605e75e03ecec50bc5e624c8c3eb5dba0e",
        ),
        (
            43,
            [7127, 42605, 16148],
            "5d20418aa10f6d9e83ad458a0fa9697fb4e8cd72913f2b493685eea791149f44",
        ),
    ],
)
def test_order_is_the_thesis_published_list(seed, start, sha256):
    order = common.nested_order(torch.arange(200).repeat_interleave(500), seed).tolist()
    assert order[:3] == start
    assert hashlib.sha256(",".join(map(str, order)).encode()).hexdigest() == sha256


def random_labels(seed):
    """1 to 12 classes of 1 to 40 images, with gaps in their numbers, in any order."""
    rng = random.Random(seed)
    classes = rng.sample(range(30), rng.randint(1, 12))
    labels = [c for c in classes for _ in range(rng.choice([1, 2, rng.randint(1, 40)]))]
    return torch.tensor(rng.sample(labels, len(labels)))


def test_every_prefix_is_balanced_for_any_class_sizes():
    for seed in range(200):
        labels = random_labels(seed)
        order = common.nested_order(labels, seed)
        assert sorted(order.tolist()) == list(range(len(labels))), seed  # so prefixes are nested
        counts = (labels[order, None] == labels.unique()).cumsum(dim=0)  # of each prefix
        is_level = counts >= counts.amax(dim=1, keepdim=True) - 1
        assert (is_level | (counts == counts[-1])).all(), seed  # or else the class has run out


def numbered(labels):
    rows = torch.arange(len(labels))
    return Images(torch.zeros(len(labels), 3, 1, 1), rows, labels, rows.numpy(), rows, rows)


def test_halves_cut_each_class_in_its_own_order():
    for seed in range(50):
        images = numbered(torch.cat([random_labels(seed), torch.tensor([98, 99])]))
        parts = halves(images)
        for c in images.labels.unique():
            own = images[images.labels == c].names.tolist()
            reference, queries = (p[p.labels == c].names.tolist() for p in parts)
            assert reference + queries == own and len(reference) - len(queries) in (0, 1)


@pytest.mark.parametrize(("classes", "each"), [(200, 50), (10, 5000)])  # Tiny-ImageNet, CIFAR-10
def test_knn_sets_are_5000_and_5000(classes, each):
    reference, queries = halves(numbered(torch.arange(classes).repeat(each)))
    assert reference.names.tolist() == list(range(5000))
    assert queries.names.tolist() == list(range(5000, 10_000))
