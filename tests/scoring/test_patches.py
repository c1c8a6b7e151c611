"""The `patches` baseline, against Coates, Lee and Ng's steps written out."""

import shutil

import numpy as np
import pytest
from helpers import load, read_csv, save

import common
import probe
from small_data_ssl.baselines import Patches


def patches_of(image):
    """Each 6 x 6 patch of a normalised image, at mean 0 and with its contrast divided out."""
    x = np.array([image[:, r : r + 6, c : c + 6].ravel() for r in range(27) for c in range(27)])
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, ddof=1, keepdims=True) + 0.003)


def test_it_whitens_clusters_and_pools_the_triangle_code(data):
    train, baseline = load(data, 32)["train"], Patches(32, "micro", 16)
    baseline.fit(train, seed=0)
    images = common.normalize(train.pixels / 255)
    x = np.concatenate([patches_of(image) for image in images.double().numpy()])
    u, s, _ = np.linalg.svd(np.cov(x.T))
    x = (x - x.mean(axis=0)) @ u @ np.diag((s + 0.1) ** -0.5) @ u.T
    distances = np.linalg.norm(x[:, None] - baseline.words.numpy(), axis=2)
    means = [x[distances.argmin(axis=1) == word].mean(axis=0) for word in range(4)]
    assert baseline.words.numpy() == pytest.approx(
        np.array(means), abs=0.02
    )  # k-means' fixed point
    code = np.maximum(0, distances.mean(axis=1, keepdims=True) - distances).reshape(-1, 27, 27, 4)
    halves = slice(14), slice(13, 27)
    pooled = np.stack([code[:, r, c].mean(axis=(1, 2)) for r in halves for c in halves], axis=2)
    assert baseline(images).numpy() == pytest.approx(pooled.reshape(-1, 16), abs=1e-3)


def test_it_is_as_wide_as_the_encoder_and_needs_no_label_and_no_test_image(data):
    def features(source, *flags):
        probe.main(["patches", "--data", str(source), "--export", "x.npz", *flags])
        return np.load("x.npz")["features"][np.load("x.npz")["splits"] == "train"]

    shutil.copytree(data, "other")
    save("other/test/class0/0.png")
    usual = features(data, "--arch", "micro")
    assert usual.shape == (40, 64) and features(data).shape == (40, 192)
    assert np.array_equal(features("other", "--arch", "micro", "--label-column", "none"), usual)


def test_it_tells_patterns_apart_where_pixels_cannot(data, finished):
    flags = ["patches", "pixels", "--data", str(data), "--shots", "10", "--draws", "1"]
    probe.main([str(finished("barlow") / "final.pt"), *flags])
    _, patches, pixels = read_csv("runs/probe.csv")
    assert float(patches["last"]) > 80 > 60 > float(pixels["last"]) and patches["arch"] == "micro"
