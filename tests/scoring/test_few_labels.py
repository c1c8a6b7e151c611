"""Few-label scores, the baselines, and predictions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import for_probe, read_csv, save, train as pretrain
from PIL import Image

import common
import plot
import probe
from small_data_ssl.cli import InputError
from small_data_ssl.own import few_labels


def scikit(x, y):
    pytest.importorskip("sklearn")
    from sklearn import linear_model, pipeline, preprocessing

    regression = linear_model.LogisticRegression(tol=1e-9, max_iter=10_000)
    return pipeline.make_pipeline(preprocessing.StandardScaler(), regression).fit(x.astype("f8"), y)


@pytest.mark.parametrize(
    ("count", "classes"), [(50, 2), (50, 5), pytest.param(50_000, 3, marks=pytest.mark.slow)]
)
def test_the_regression_is_scikit_learns_at_any_scale(count, classes):
    y = torch.arange(count + 100) % classes * 2
    x = torch.randn(len(y), 20) @ torch.randn(20, 20) + y[:, None] * torch.randn(20) / 4
    expected = scikit(x[:count].numpy(), y[:count].numpy())
    for scale in (1, torch.logspace(-6, 6, 20)):
        scaled = torch.cat([x * scale, torch.ones(len(x), 1)], dim=1)
        labels, confidence = few_labels.logistic_regression(
            scaled[:count], y[:count], scaled[count:]
        )
        assert labels.tolist() == expected.predict(x[count:].numpy()).tolist()
        assert confidence.numpy() == pytest.approx(
            expected.predict_proba(x[count:].numpy()).max(1), abs=1e-3
        )


def test_the_weak_directions_of_a_pca_are_not_scaled_up():
    y = torch.arange(220) % 2
    x = 0.01 * torch.randn(220, 190)
    x[:, 0] += y
    right = [
        few_labels.logistic_regression(x[:10], y[:10], x[20:], pool).labels
        for pool in ("mean", "pca")
    ]
    assert (right[0] == y[20:]).sum() < 195 and (right[1] == y[20:]).all()


def test_shots_are_the_mean_and_spread_of_scikit_learn_on_balanced_draws(data, finished):
    flags = [str(finished("barlow") / "final.pt"), "--data", str(data)]
    probe.main([*flags, "--export", "x.npz"])
    probe.main([*flags, "--shots", "2", "5", "--draws", "3", "--seed", "7"])
    exported, (_, train, test) = np.load("x.npz"), next(for_probe(str(data), 32, "data"))
    x, x_test = (exported["features"][exported["splits"] == split] for split in ("train", "test"))
    y, y_test = (exported["labels"][exported["splits"] == split] for split in ("train", "test"))
    orders = [common.nested_order(train.labels, seed) for seed in range(3)]
    for row, shots in zip(read_csv("runs/probe.csv"), (2, 5), strict=True):
        draws = few_labels.draw_labels(train, shots, orders).numpy()
        assert all(np.bincount(y[rows]).tolist() == [shots] * 4 for rows in draws)
        assert len({frozenset(rows) for rows in draws}) == 3
        scores = [100 * scikit(x[rows], y[rows]).score(x_test, y_test) for rows in draws]
        expected = pytest.approx([shots, np.mean(scores), np.std(scores, ddof=1)], abs=0.01)
        assert [float(row[column]) for column in ("shots", "last", "spread")] == expected
        assert json.loads(row["by_draw"]) == pytest.approx(scores)
        own = test.families.argsort()[3::20].numpy()
        fold = [scikit(x[rows], y[rows]).score(x_test[own], y_test[own]) for rows in draws]
        assert json.loads(row["by_fold"])[3] == pytest.approx(100 * np.mean(fold), abs=0.01)


@pytest.fixture
def uneven():
    """Two of the four rare test images look like the common class."""
    for split, name, greys in (
        ("train", "common", range(10, 30)),
        ("train", "=rare", range(200, 206)),
        ("test", "common", range(30, 46)),
        ("test", "=rare", (210, 211, 5, 6)),
    ):
        for grey in greys:
            save(f"set/{split}/{name}/{grey}.png", grey)
    return ["colour", "--data", "set", "--image-size", "8"]


def test_more_shots_than_a_class_has_names_the_class(uneven):
    with pytest.raises(InputError, match="--shots 7, but the class =rare has 6"):
        probe.main([*uneven, "--shots", "2", "7"])


@pytest.mark.parametrize("flags", ["--shots 3 --draws 1", "--standardize"])
def test_a_rare_class_shows_in_its_recall_and_in_the_confusions(uneven, flags):
    probe.main([*uneven, *flags.split()])
    (row,) = read_csv("runs/probe.csv")
    assert (row["last"], row["balanced"]) == ("90.00", "75.00")
    assert json.loads(row["recall"]) == {"=rare": 50, "common": 100}
    (axes,) = plot.main(["confusions", "runs/probe.csv"]).axes
    assert axes.images[0].get_array().tolist() == [[50, 50], [0, 100]]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["=rare", "common"]


def test_predictions_name_each_file_and_its_class_and_overwrite_nothing_else(uneven):
    for name, grey in {"b.png": 20, "test/a.png": 203}.items():
        save(f"new/{name}", grey)
    for _ in range(2):
        probe.main([*uneven, "--predict", "new", "--out", "labels.csv"])
    rows = read_csv("labels.csv")
    assert [(r["file"], r["label"]) for r in rows] == [
        ("b.png", "common"),
        ("test/a.png", "'=rare"),
    ]
    assert all(0.9 < float(row["confidence"]) <= 1 for row in rows)
    probe.main([*uneven, "--protocol", "knn"])
    with pytest.raises(InputError, match="another --out"):
        probe.main([*uneven, "--predict", "new", "--out", "runs/probe.csv"])


def test_new_deep_images_get_the_labelled_ones_scale():
    def noise(level):
        return np.random.RandomState(level).randint(level, level + 300, (8, 8)).astype("u2")

    for i in range(6):
        save(f"set/dim/{i}.png", noise(100 + i))
        save(f"set/bright/{i}.png", noise(3000 + i))
    for name in ("dim", "bright"):  # by its own range, either folder would be mid-grey
        shutil.copytree(f"set/{name}", name)
        probe.main(["colour", "--data", "set", "--image-size", "8", "--predict", name])
        assert {row["label"] for row in read_csv("runs/predictions.csv")} == {name}


def test_an_export_keeps_the_scale_of_the_checkpoints_run():
    for i in range(12):
        noise = np.random.RandomState(i).randint(500, 1500, (8, 8)).astype("u2")
        for name, gain in (("one/dim", 1), ("one/bright", 4), ("two/dim", 1)):
            save(f"{name}/{i}.png", noise * gain + np.uint16(i * (gain > 1)))
    run, found = pretrain(Path("one"), flags="--steps 1 --schedule cosine --eval-every 0"), []
    for plate, name in (("one", "dim/0.png"), ("two", "0.png")):
        probe.main([str(run / "final.pt"), "--data", plate, "--export", "x.npz"])
        found.append(np.load("x.npz")["features"][np.load("x.npz")["names"] == name])
    assert found[0] == pytest.approx(found[1], abs=1e-5) and found[0].shape == (1, 64)


def test_colour_sees_the_colours_and_not_their_places():
    pixels = np.random.RandomState(0).randint(256, size=(8, 8, 3), dtype="u1")
    for name, image in {"a": pixels, "b": pixels[::-1], "c": pixels[..., ::-1]}.items():
        save(f"set/{name}.png", image.copy())
    probe.main("colour --data set --image-size 8 --export x.npz".split())
    a, b, c = np.load("x.npz")["features"]
    assert a == pytest.approx(b) and a != pytest.approx(c, abs=0.01)


@pytest.mark.parametrize("name", ["test_vit.r160_in1k", "resnet18.a1_in1k"])
def test_timm_features_are_those_of_the_whole_original_file(hub, name):
    save("set/a.png", np.random.RandomState(0).randint(256, size=(200, 300, 3), dtype="u1"))
    probe.main([f"timm:{name}", *"--data set --image-size 8 --export x.npz".split()])
    model = hub.create_model(name, num_classes=0).eval()
    config = hub.data.resolve_model_data_config(model)
    whole = np.array(Image.open("set/a.png").resize(config["input_size"][1:], Image.BICUBIC))
    x = (torch.tensor(whole) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    expected = model(x.permute(2, 0, 1)[None])
    found = torch.tensor(np.load("x.npz")["features"])
    torch.testing.assert_close(
        found, expected, atol=1e-4 * float(expected.detach().max()), rtol=1e-3
    )
