"""kNN against brute force, and effective rank against spectra with a known answer."""

import math
from collections import Counter

import pytest
import torch
from helpers import ROOT, read_csv

import common
from small_data_ssl import advice


def brute_force(reference, labels, query, k):
    nearest = sorted(range(len(labels)), key=lambda i: math.dist(reference[i], query))[:k]
    votes = Counter(labels[i] for i in nearest)
    return min(votes, key=lambda label: (-votes[label], label))


@pytest.mark.parametrize("k", [1, 20, 100])
@pytest.mark.parametrize("offset", [0, 1000])  # far from 0, distance by dot products goes wrong
def test_knn_equals_brute_force(k, offset):
    reference, queries = (torch.randn(n, 6) * torch.rand(n, 1) + offset for n in (60, 1100))
    labels = torch.randint(7, (60,))
    lists = reference.tolist(), labels.tolist()
    expected = torch.tensor([brute_force(*lists, query, k) for query in queries.tolist()])
    assert common.knn_accuracy(reference, labels, queries, expected, k) == 100
    expected[:275] += 1
    assert common.knn_accuracy(reference, labels, queries, expected, k) == 75


@pytest.mark.parametrize(
    ("variances", "rank"),
    [([1] * 8, 8), ([3] + [0] * 7, 1), ([2, 1, 1, 0], 2**1.5), ([0, 0], 0)],
)
def test_effective_rank(variances, rank):
    axes = torch.tensor(variances).sqrt().diag()
    rotation = torch.linalg.qr(torch.randn_like(axes)).Q
    x = torch.cat([axes, -axes]) @ rotation + 5
    assert common.effective_rank(x) == pytest.approx(rank, abs=1e-4)


def test_features_are_of_normalised_images_in_any_number():
    encoder, pixels = common.ViT("micro", 8), torch.randint(256, (501, 3, 8, 8), dtype=torch.uint8)
    expected = encoder(common.normalize(pixels / 255))
    torch.testing.assert_close(common.features(encoder, pixels), expected)
    assert encoder.training


def test_a_reading_describes_the_spectrum_of_the_queries(data, monkeypatch):
    axes = torch.tensor([6.0, 3, 1, 0, 0, 0, 0, 0, 0, 0]).sqrt().diag()
    monkeypatch.setattr(common, "features", lambda *_: torch.cat([axes, -axes]))
    reading = common.evaluate(None, [], [], "fp32")
    assert reading["top_eigenvalue_share"] == pytest.approx(0.6)
    assert reading["participation_ratio"] == pytest.approx(10**2 / (36 + 9 + 1))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_features_in_half_precision_are_close_and_come_back_in_fp32(precision):
    encoder, pixels = common.ViT("micro", 16), torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    half, full = common.features(encoder, pixels, precision), common.features(encoder, pixels)
    torch.testing.assert_close(half, full, atol=0.06, rtol=0)
    assert not torch.equal(half, full)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("results/h100/*/log.csv")), ids=lambda p: p.parent.name
)
def test_a_healthy_full_size_run_gets_no_warning_of_a_collapse(path):
    rows = [row for row in read_csv(path) if row["effective_rank"]]
    log = [{"step": int(x["step"]), "effective_rank": float(x["effective_rank"])} for x in rows]
    assert not any(advice.collapse(log[: i + 1], 192) for i in range(len(log)))


@pytest.mark.parametrize("ranks", [[6, 3, 1.2], [6, 60, 8], [3, 3, 3]])
def test_a_collapse_is_named_with_something_to_try(ranks):
    log = [{"step": 1000 * i, "effective_rank": rank} for i, rank in enumerate(ranks)]
    assert "--lr" in advice.collapse(log, 192)
