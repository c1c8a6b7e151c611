"""Forms of published sets that the tables of test_layouts.py cannot describe."""

import csv
import io
import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import for_monitor, for_pretraining, for_probe, load, read_csv, save, train
from test_layouts import read, table, write

import probe
from small_data_ssl.cli import InputError
from small_data_ssl.shapes import draw_shapes


def test_unlabelled_images_pretrain_and_are_not_probed():
    write("train/{c}/{i}.png unlabeled/{i}.png")
    for i in range(4):
        save(f"set/test/cat/{i}.png", 70 + i)
    assert len(for_pretraining("set", 8, "cache")[0]) == 8
    assert [len(part) for part in next(for_probe("set", 8, "cache"))[1:]] == [4, 4]


def test_one_training_class_pretrains_whole_and_the_probe_says_why_it_cannot():
    write(
        "train/cat/{u}.png train/cat/{u}.png test/{c}/{i}.png !ground_truth/dog/{i}_mask.png",
    )
    assert [images.labels.unique().tolist() for images in load("set").values()] == [[0, 1], [0]]
    assert len(for_pretraining("set", 8, "cache")[0]) == 8
    with pytest.raises(InputError, match="train has only one class, cat"):
        next(for_probe("set", 8, "cache"))


def test_medmnist():
    labels = np.array([[10], [2], [2]])
    images = np.broadcast_to(labels[..., None], (3, 28, 28)).astype("u1")
    arrays = {
        f"{s}_{k}": x
        for s in ("train", "val", "test")
        for k, x in (("images", images), ("labels", labels))
    }
    np.savez("set.npz", **arrays)
    assert read("set.npz") == dict.fromkeys(("train", "val", "test"), {"10": 1, "2": 2})
    assert load("set.npz")["val"].pixels[:, 2, 0, 0].tolist() == [10, 2, 2]
    np.savez("set.npz", train_images=np.zeros((3, 28, 28, 28), "u1"))
    with pytest.raises(InputError, match=r"train_images is \(3, 28, 28, 28\)"):
        load("set.npz")


def test_a_monitor_takes_the_same_choices():
    write("a/{c}/{i}.png b/{c}/{i}.png")
    reference, _ = for_monitor("set", label_column="folder2")
    assert list(reference.classes) == ["cat", "dog"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_that_does_not_state_its_encoding(encoding):
    save("x.png")
    name = "größe".encode(encoding)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for folder in ("Q" * len(name), "klein"):
            archive.write("x.png", f"{folder}/1.png")
    Path("set.zip").write_bytes(buffer.getvalue().replace(b"Q" * len(name), name))
    assert list(load("set.zip")["train"].classes) == ["größe", "klein"]


def test_photos_that_share_a_stem_are_all_kept():
    for i, suffix in enumerate(["jpg", "png"] * 2):
        save(f"set/{i // 2}.{suffix}", draw_shapes(str(i)))
    save("set/0.tif", np.random.RandomState(0).rand(8, 8).astype("f4"))
    assert len(load("set")["train"]) == 5


@pytest.mark.parametrize("form", ["cells", "rows", "columns", "lists"])
def test_images_with_several_labels_pretrain_and_the_probe_says_how_to_score_one(form, tmp_path):
    sets = [["ash"], ["elm"], ["oak"], ["ash", "elm"], ["elm", "ash"]] * 12
    for i, labels in enumerate(sets):
        noise = np.random.RandomState(i).randint(60, size=(16, 16), dtype=np.uint8)
        save(f"set/{i}.png", noise + np.uint8(150 * ("ash" in labels)))
    trees, each = ["ash", "elm", "oak"], [(f"{i}.png", x) for i, x in enumerate(sets)]
    lines = {
        "cells": [["file", "label"], *([name, ",".join(x)] for name, x in each)],
        "rows": [["file", "label"], *([name, one] for name, x in each for one in x)],
        "columns": [["file", *trees], *([n, *(int(t in x) for t in trees)] for n, x in each)],
    }
    if form == "lists":
        table("metadata.jsonl", *(json.dumps({"file_name": n, "label": x}) for n, x in each))
    else:
        with open("set/labels.csv", "w", newline="") as file:
            csv.writer(file).writerows(lines[form])
    run = train(tmp_path / "set", flags="--epochs 1 --schedule cosine")
    command = [str(run / "final.pt"), "colour", "--data", "set", "--cache", "cache"]
    with pytest.raises(InputError, match="several labels") as refusal:
        probe.main(command)
    probe.main([*command, *shlex.split(str(refusal.value).rpartition("give ")[2])])
    assert float(read_csv("runs/probe.csv")[-1]["last"]) == 100
