"""The linear probe against its recipe written out, and probe.py's table."""

import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import for_probe, read_csv, right_on, write_vtab

import common
import probe
from small_data_ssl import augment, data as datasets, scores
from small_data_ssl.cli import InputError


def test_linear_probe_equals_momentum_sgd_written_out():
    x, y = torch.randn(640, 5) + 1, torch.randint(3, (640,))
    x[:, 0] += y
    protocol = probe.Protocol(epochs=12, batch_size=512)  # one batch, so order does not matter
    ours = probe.linear_probe(x[None, :40], y[:40], x[40:], 3, protocol).predictions

    torch.manual_seed(0)
    start = torch.nn.Linear(5, 3).weight.detach().normal_(0, 0.01).numpy()
    weights, velocity, expected = np.c_[start, np.zeros(3)], 0, []
    x, y = np.c_[x.numpy(), np.ones(640)], y.numpy()
    for epoch in range(12):
        p = np.exp(x[:40] @ weights.T)
        gradient = (p / p.sum(1, keepdims=True) - np.eye(3)[y[:40]]).T @ x[:40] / 40
        velocity = 0.9 * velocity + gradient
        weights = weights - 0.2 * (1 + math.cos(math.pi * epoch / 12)) / 2 * velocity
        expected.append((x[40:] @ weights.T).argmax(1).tolist())
    assert ours.tolist() == expected and len(ours.unique(dim=0)) > 5


@pytest.fixture
def calls(monkeypatch):
    """What each linear probe was given."""
    given, fit = [], probe.linear_probe
    monkeypatch.setattr(probe, "linear_probe", lambda *args: given.append(args) or fit(*args))
    return given


def test_best_is_the_highest_epoch_and_last_the_last(data, monkeypatch):
    monkeypatch.setattr(probe, "linear_probe", lambda *_: right_on([10, 30, 20]))
    probe.main(["pixels", "--data", str(data)])
    assert [read_csv("runs/probe.csv")[0][c] for c in ("best", "last")] == ["75.00", "50.00"]


def test_the_two_cifar_recipes_use_their_own_features(data, monkeypatch, calls):
    monkeypatch.setitem(vars(probe.PROTOCOLS["cifar10-ijepa"]), "sizes", (12, 8))
    flags = "random --arch micro --image-size 16 --protocol cifar10-barlow cifar10-ijepa knn"
    probe.main([*flags.split(), "--data", str(data)])
    barlow, ijepa, knn = read_csv("runs/probe.csv")
    assert [barlow[c] for c in ("pool", "train_images")] == ["cls", "40"]
    assert [ijepa[c] for c in ("pool", "train_images", "test_images")] == ["mean", "12", "8"]
    assert knn["pool"] == "cls" and knn["best"] == knn["last"]

    _, train, _ = next(for_probe(str(data), 16, "data"))
    torch.manual_seed(42)
    encoder = common.ViT("micro", 16)
    expected = [common.features(encoder, x) for x in (train.pixels, train.pixels.flip(3))]
    torch.testing.assert_close(calls[0][0], torch.stack(expected))
    assert calls[1][0].shape == (1, 12, 64) and calls[1][1].bincount().tolist() == [3, 3, 3, 3]


def test_a_partial_bundle_is_called_partial():
    write_vtab(Path("bundle/wrapper"), ["cifar", "eurosat", "mine"])
    probe.main("random --arch micro --image-size 8 --data bundle --out scores.csv".split())
    rows = read_csv("scores.csv")
    assert [row["task"] for row in rows] == [
        *("cifar", "eurosat", "mine"),
        *("mean_natural_partial_1_of_7", "mean_specialized_partial_1_of_4", "mean_partial_2_of_19"),
    ]
    # Training has two of the three test classes, and tells those two apart.
    assert {(row["protocol"], row["last"]) for row in rows[:2] + rows[3:]} == {("vtab", "66.67")}
    assert rows[0]["train_images"] == "12"


def test_means_give_the_thesis_table():
    """Its 1k row: the overall mean is over tasks, not over groups."""
    published = {"natural": 21.5, "specialized": 67.9, "structured": 27.2}
    groups = scores.VTAB_GROUPS.items()
    rows = [{"task": t, "best": published[g], "last": 0} for g, tasks in groups for t in tasks]
    means = {row["task"]: round(row["best"], 1) for row in scores.vtab_means(rows)}
    assert means == {f"mean_{group}": value for group, value in published.items()} | {"mean": 33.7}


def test_random_is_shaped_like_the_checkpoint_and_rows_are_never_lost_or_doubled(data, finished):
    start = str(finished("barlow") / "epoch_0000.pt")
    for checkpoints in ([start, "random"], [start], ["random", start, "--seed", "1"]):
        probe.main([*checkpoints, "--data", str(data)])
    untrained, other_seed, trained = read_csv("runs/probe.csv")
    assert (untrained["seed"], other_seed["seed"], trained["checkpoint"]) == ("42", "1", start)
    for column in ("arch", "image_size", "best", "last"):  # the same seed, so the same weights
        assert untrained[column] == trained[column]


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, good: path.write_text("step,loss\n"), "not a checkpoint"),
        (lambda path, good: path.touch(), "not a checkpoint"),
        (lambda path, good: path.write_bytes(good.read_bytes()[:5000]), "is damaged"),
        (lambda path, good: path.write_bytes(pickle.dumps(Planted(), 2)), "not a checkpoint"),
        (lambda path, good: torch.save({"w": torch.ones(1)}, path), "not a checkpoint of this"),
        (lambda path, good: torch.save(torch.load(good) | {"format": 2}, path), "has format 2"),
        (lambda path, good: path.mkdir(), "is a folder"),
        (lambda path, good: None, "No such file"),
    ],
)
def test_what_is_no_checkpoint_is_refused_before_any_work(data, finished, write, cause):
    good = finished("barlow") / "final.pt"
    write(Path("bad.pt"), good)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.*$"):
        common.launch(lambda: probe.main([str(good), "bad.pt", "--data", str(data)]))
    assert set(os.listdir()) <= {"bad.pt"}


def test_another_file_is_not_overwritten(data):
    Path("notes.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="not a table of probe results"):
        probe.main(["random", "--data", str(data), "--out", "notes.csv"])
    assert Path("notes.csv").read_text() == "a,b\n1,2\n"


def test_unlabelled_images_are_refused(data):
    with pytest.raises(InputError, match="has no labels"):
        probe.main(["random", "--data", str(data / "train/class0")])


def test_our_protocol_standardises_by_the_training_sets_statistics(data, calls):
    for flags in (["--no-standardize"], []):
        probe.main(["random", "--arch", "micro", "--image-size", "8", "--data", str(data), *flags])
    (raw, _, raw_test, *_), (_, _, test, *_) = calls
    norm = torch.nn.BatchNorm1d(64, eps=1e-6, affine=False).eval()
    norm.running_var, norm.running_mean = torch.var_mean(raw[0], dim=0, correction=0)
    torch.testing.assert_close(test, norm(raw_test), atol=1e-4, rtol=0)
    assert [r["protocol"] for r in read_csv("runs/probe.csv")] == ["linear", "linear+standardized"]


def test_an_encoder_without_cls_is_probed_by_its_patch_mean(data, finished):
    flags = [str(finished("ijepa") / "final.pt"), "--data", str(data)]
    probe.main(["random", *flags, "--protocol", "cifar10-barlow"])
    assert [row["pool"] for row in read_csv("runs/probe.csv")] == ["mean", "mean"]
    with pytest.raises(InputError, match="has no CLS token"):
        probe.main([*flags, "--pool", "cls"])


def test_a_method_that_trains_the_patch_mean_is_scored_on_it(data, finished):
    flags = [str(finished("extras.frugal") / "final.pt"), "--data", str(data), "--epochs", "1"]
    for pool in ([], ["--pool", "cls"]):
        probe.main([*flags, "--protocol", "cifar10-barlow", *pool])
    assert [row["pool"] for row in read_csv("runs/probe.csv")] == ["mean", "cls"]


def test_pixels_are_the_image_averaged_to_8_by_8(data):
    probe.main(["pixels", "--data", str(data), "--image-size", "32", "--export", "pixels.npz"])
    images, *_ = datasets.one_task(str(data), common.Config(image_size=32).reading).values()
    blocks = images.pixels.numpy().reshape(-1, 3, 8, 4, 8, 4).mean(axis=(3, 5)) / 255
    mean, spread = (np.reshape(x, (3, 1, 1)) for x in (augment.MEAN, augment.STD))
    expected = ((blocks - mean) / spread).reshape(-1, 192)
    assert np.load("pixels.npz")["features"][: len(images)] == pytest.approx(expected, abs=1e-5)


def test_max_images_keeps_a_balanced_subset_under_another_name(data, calls):
    flags = ["pixels", "--data", str(data), "--max-images", "12"]
    probe.main(flags)
    ((_, labels, test, *_),) = calls
    assert labels.bincount().tolist() == [3, 3, 3, 3] and len(test) == 12
    assert read_csv("runs/probe.csv")[0]["protocol"] == "linear+standardized+max-images=12"
    with pytest.raises(InputError, match="--max-images does not go with --shots"):
        probe.main([*flags, "--shots", "2"])


def test_a_pattern_stands_for_the_files_that_fit_it(data, finished):
    probe.main([str(finished("barlow") / "epoch_*.pt"), "--data", str(data), "--protocol", "knn"])
    assert [row["epoch"] for row in read_csv("runs/probe.csv")] == ["0", "2", "4"]


def test_each_protocol_has_its_own_images_features(data, monkeypatch, calls):
    monkeypatch.setitem(vars(probe.PROTOCOLS["linear-10k"]), "sizes", (20, 20))
    for protocols in ("linear linear-10k", "linear-10k"):
        probe.main(f"pixels --data {data} --max-images 12 --protocol {protocols}".split())
    torch.testing.assert_close(calls[1][:3], calls[2][:3])


def test_image_size_holds_for_a_checkpoint_too(data, finished):
    start = str(finished("barlow") / "epoch_0000.pt")
    probe.main([start, "pixels", "--data", str(data), "--image-size", "16", "--protocol", "knn"])
    assert [row["image_size"] for row in read_csv("runs/probe.csv")] == ["16", "16"]
