"""Sets as their owners publish them: read right, or refused with advice that works."""

import csv
import io
import json
import os
import shlex
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import for_pretraining, load, read_csv, save, train
from test_layouts import BOTH, GREY, MASK, NONE, read, rows, table, write

import probe
from small_data_ssl.cli import InputError
from small_data_ssl.shapes import draw_shapes

TWICE = {"cat": 4, "dog": 4}

# Evidence that conflicts


def test_two_batches_with_a_table_each_are_no_classes():
    write("Batch 1/{i}.bmp", "!Batch 1/{i}.png", "Batch 2/{i}.bmp", "!Batch 2/{i}.png")
    for batch in (1, 2):
        table(f"Labels of Batch {batch}.csv", "image ID,class", *rows("{i},{c}"))
    with pytest.raises(InputError, match="--label-column folder1 or class"):
        load("set")
    assert read(label_column="class") == {"train": TWICE}


def test_tables_that_fit_either_folder_are_refused():
    write("north/{i}.png", "south/{i}.png")
    table("first.csv", "image,class", *rows("{i}.png,{c}"))
    with pytest.raises(InputError, match="could be north/0.png or south/0.png.*file,label,split"):
        load("set")
    assert read(label_column="folder1") == {"train": {"north": 4, "south": 4}}


@pytest.mark.parametrize("has_table", [False, True])
def test_a_repositorys_folders_are_no_classes(has_table):
    write(*["src/package/images/{u}.png"] * 6)
    save("set/doc/overview.png")
    if has_table:
        table(
            "src/package/labels.csv", *(x for p in range(6) for x in rows("images/{u}.png {c}", p))
        )
    with pytest.raises(InputError, match="file,label,split"):
        load("set")
    assert read("set/src") == {"train": {"cat": 12, "dog": 12} if has_table else {"": 24}}


def test_lists_give_the_splits_though_a_test_csv_names_every_image():
    write(*["VOC/JPEGImages/f{u}.png"] * 3)
    save("set/example.png")
    for p, split in enumerate(("train", "val", "test")):
        table(f"VOC/ImageSets/Main/{split}.txt", *rows("f{u}", p))
    boxes = [
        row for p in range(3) for row in rows("f{u}.png,seed,3", p) + rows("f{u}.png,husk,7", p)
    ]
    table("test.csv", "filename,kind,xmin", *boxes)
    assert read(label_column="none") == {"train": NONE, "val": NONE, "test": NONE}


def test_a_split_that_leaves_one_image_to_train_on_is_refused():
    write(*["images/{u}.png"] * 3)
    save("set/example.png")
    table("test.csv", "file,label", *(row for p in range(3) for row in rows("{u}.png,{c}", p)))
    with pytest.raises(InputError, match="leave 1 of 13 images to train on.*file,label,split"):
        load("set")


def test_a_table_of_images_outside_the_splits_is_refused_with_ways_that_work():
    write("whole/{i}.png", "crops/train/{c}/a{i}.png", "crops/test/{c}/b{i}.png")
    table("labels.csv", "id,stress", *rows("{i},{c}"))
    with pytest.raises(InputError, match="labels.csv labels whole/0.png.*--data that table"):
        load("set", label_column="stress")
    assert read("set/labels.csv", label_column="stress")["train"] == BOTH
    assert read("set/crops") == {"train": BOTH, "test": BOTH}


def test_the_table_that_a_refusal_shows_settles_it():
    write("north/{c}/{i}.png", "south/{c}/{i}.png")
    lines = rows("north/{c}/{i}.png,{c},train") + rows("south/{c}/{i}.png,{c},test")
    table("mine.csv", "file,label,split", *lines)
    assert read("set/mine.csv") == {"train": BOTH, "test": BOTH}


# Label files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   "])
@pytest.mark.parametrize("style", ["plain", "capitals", "empty rows", "title"])
def test_one_table_gives_one_result_however_it_was_saved(encoding, separator, style):
    write("images/{u}.png", "images/{u}.png")
    lines = [
        "file,kept,label,split",
        *rows("{u}.png,4°C,{c},train"),
        *rows("{u}.png,é,{c},test", 1),
    ]
    if style == "capitals":
        lines = [x.upper().replace("CAT", "cat").replace("DOG", "dog") for x in lines]
    elif style == "empty rows":
        lines = ["", *lines[:3], ",,,", "", *lines[3:], ",,,"]
    elif style == "title":
        lines = ["Pets of Zoë", "", *lines]
    text = "\n".join(lines).replace(",", separator)
    Path("set/labels.csv").write_text(text, encoding, newline="\r\n")
    assert read() == read("set/labels.csv") == {"train": BOTH, "test": BOTH}


def test_columns_parted_by_spaces_need_no_header():
    write("images/{u}.png", "images/{u}.png")
    table("labels.csv", *rows("images/{u}.png  0.5      {c}"), *rows("images/{u}.png  1.0  {c}", 1))
    assert read(label_column="column3") == {"train": TWICE}


def test_lists_of_path_and_label_keep_val_out_of_pretraining():
    write("images/my {u}.png", "images/my {u}.png")
    table("meta/train.txt", *rows("images/my {u}.png {c}"))
    table("meta/val.txt", *rows("images/my {u}.png {c}", 1))
    assert read() == {"train": BOTH, "val": BOTH}
    assert all("my 00" in name for name in for_pretraining("set", 8, "cache")[0].names)


def test_metadata_jsonl():
    write("train/{i}.png")
    records = ({"file_name": f"{i}.png", "label": c} for i, c in enumerate([*GREY] * 2))
    table("train/metadata.jsonl", *map(json.dumps, records))
    assert read() == {"train": BOTH}


# Names


def test_a_row_never_takes_another_folders_image():
    write("day1/{i}.png", "day2/{i}.png")
    os.remove("set/day2/0.png")
    table("labels.csv", "file,label", *rows("day2/{i}.png,{c}"))
    assert read("set/labels.csv") == {"train": {"cat": 1, "dog": 2}}


def test_accents_match_however_they_are_stored():
    write(unicodedata.normalize("NFD", "café {i}.png"))
    table("labels.csv", "file,label", *rows(unicodedata.normalize("NFC", "café {i}.png,{c}")))
    assert read() == {"train": BOTH}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_that_does_not_state_its_encoding(encoding):
    save("x.png")
    name = "größe".encode(encoding)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for folder in ("Q" * len(name), "klein"):
            archive.write("x.png", f"{folder}/1.png")
    Path("set.zip").write_bytes(buffer.getvalue().replace(b"Q" * len(name), name))
    assert list(load("set.zip")["train"].classes) == ["größe", "klein"]


def test_a_labels_case_and_spaces_make_no_new_class():
    write("{i}.png")
    labels = ["Red fox", "red fox", "Red\u00a0fox", "hare"]
    table("labels.csv", "file,label", *(f"{i}.png,{label}" for i, label in enumerate(labels)))
    assert read() == {"train": {"Red fox": 3, "hare": 1}}


def test_split_folders_may_have_other_words():
    write("Train Data/{c}/{i}.png", "Final Test/{c}/{i}.png")
    assert read() == {"train": BOTH, "test": BOTH}


# Masks, and several labels


def test_masks_that_differ_from_their_photos_only_by_suffix_are_counted(capsys):
    for i, name in enumerate([*GREY] * 2):
        save(f"set/{name}/Imgs/{i}.jpg", draw_shapes(str(i)))
        save(f"set/{name}/Imgs/{i}.png", MASK)
    assert [Path(name).suffix for name in load("set")["train"].names] == [".jpg"] * 4
    assert "left out: 4 masks" in capsys.readouterr().err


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
