"""Data sets as people lay them out. An image's grey level tells its class: cat 60, dog 120."""

import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import for_monitor, for_pretraining, for_probe, load, save

from small_data_ssl.cli import InputError
from small_data_ssl.images import Reading
from small_data_ssl.own import layouts

GREY = {"cat": 60, "dog": 120}
MASK = np.tri(8, dtype=np.uint8) * 255
BOTH, NONE = {"cat": 2, "dog": 2}, {"": 4}


def write(*patterns, root="set"):
    """Four images for each pattern, in which {c} is the class and {i} a number. ! makes masks."""
    for p, pattern in enumerate(patterns):
        for i, c in enumerate(["cat", "dog"] * 2):
            name = pattern.lstrip("!").format(c=c, i=i, u=f"{10 * p + i:03d}")
            save(f"{root}/{name}", MASK if pattern[0] == "!" else GREY[c] + i)


def table(name, *lines):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text("\n".join(lines), encoding="utf-8")


def rows(pattern, p=0):
    pets = enumerate(["cat", "dog"] * 2)
    return [
        pattern.format(c=c, i=i, u=f"{10 * p + i:03d}", cat=1 - i % 2, dog=i % 2) for i, c in pets
    ]


def read(source="set", **reading):
    """Each split's count of each class, once the pixels have borne out the labels."""
    found = {}
    for split, images in load(source, **reading).items():
        names = ["" if label < 0 else images.classes[label] for label in images.labels.tolist()]
        for name, grey in zip(names, images.pixels[:, 0, 0, 0].tolist(), strict=True):
            assert 0 <= grey - GREY.get(name, grey) < 4 and grey != 255
        found[split] = dict(Counter(names))
    return found


@pytest.mark.parametrize(
    ("patterns", "expected", "said"),
    [
        (
            "seg_train/seg_train/{c}/{i}.png seg_test/seg_test/{c}/{i}.png seg_pred/{i}.png",
            {"train": BOTH, "test": BOTH},
            "left out: 4 images outside the splits (seg_pred/)",
        ),
        ("train_set/{c}/{i}.png test_set/{c}/{i}.png", {"train": BOTH, "test": BOTH}, "in splits"),
        ("x/TrainingData/{c}/{i}.png x/TESTSET/{c}/{i}.png", {"train": BOTH, "test": BOTH}, ""),
        ("train/{c}/{i}.png eval/{c}/{i}.png", {"train": BOTH, "val": BOTH}, "val: 2 classes"),
        ("train/{i}.png val/{i}.png eval/{i}.png", {"train": NONE, "val": NONE, "test": NONE}, ""),
        ("images/train2017/{i}.png images/val2017/{i}.png", {"train": NONE, "val": NONE}, ""),
        ("{c}/train/{i}.png {c}/test/{i}.png", {"train": BOTH, "test": BOTH}, "(cat 2, dog 2)"),
        ("{c}/{i}.png test/{c}/{i}.png", {"train": BOTH, "test": BOTH}, ""),
        ("images/{i}.png test/{i}.png", {"train": NONE, "test": NONE}, ""),
        (
            "train/{c}/{i}.png train2/{c}/{i}.png val/{c}/{i}.png",
            {"train": BOTH, "val": BOTH},
            "train2/",
        ),
        (
            "train/{c}/{i}.png test/{c}/{i}.png unlabeled/{i}.png",
            {"train": BOTH | NONE, "test": BOTH},
            "and 4 unlabelled",
        ),
        ("{c}/{i}.png Unlabelled/{i}.png", {"train": BOTH | NONE}, ""),
        ("images/{i}.png !masks/{i}.png", {"train": NONE}, "left out: 4 masks (masks/)"),
        ("JPEGImages/{i}.png !SegmentationClass/{i}.png", {"train": NONE}, "4 masks"),
        ("img/img_{i}.png !mask/m{i}.png", {"train": NONE}, "4 masks"),
        ("{c}/{i}.png !{c}/{i}_mask.png !{c}/{i}_mask_1.png", {"train": BOTH}, "8 masks"),
        (
            "train/images/{i}.png !train/gt/{i}.png val/images/{i}.png",
            {"train": NONE, "val": NONE},
            "",
        ),
        ("images_part_1/{u}.png images_part_2/{u}.png", {"train": {"": 8}}, "without labels"),
        # Classes may have such names too.
        ("mask/{i}.png no_mask/{i}.png", {"train": {"mask": 4, "no_mask": 4}}, ""),
        ("mask/{i}.png hat/{i}.png", {"train": {"mask": 4, "hat": 4}}, ""),
        ("control/{i}.png test/{i}.png", {"train": {"control": 4, "test": 4}}, ""),
        ("valid/{i}.png invalid/{i}.png", {"train": {"valid": 4, "invalid": 4}}, ""),
        ("toy_train/{i}.png test_tube/{i}.png", {"train": {"toy_train": 4, "test_tube": 4}}, ""),
    ],
)
def test_folders(patterns, expected, said, capsys):
    write(*patterns.split())
    assert read() == expected and said in capsys.readouterr().err


def test_unlabelled_images_pretrain_and_are_not_probed():
    write("train/{c}/{i}.png", "unlabeled/{i}.png")
    for i in range(4):
        save(f"set/test/cat/{i}.png", 70 + i)
    assert len(for_pretraining("set", 8, "cache")[0]) == 8
    assert [len(part) for part in next(for_probe("set", 8, "cache"))[1:]] == [4, 4]


def test_two_sites_of_the_same_classes_are_refused_with_ways_that_work():
    write("north/{c}/{i}.png", "south/{c}/{i}.png")
    with pytest.raises(InputError, match="2 sets.* same 2 classes.*--label-column folder2"):
        load("set")
    assert read("set/north") == {"train": BOTH}
    assert read(label_column="folder2") == {"train": {"cat": 4, "dog": 4}}
    assert read(label_column="folder1") == {"train": {"north": 4, "south": 4}}


def test_one_training_class_pretrains_whole_and_the_probe_says_why_it_cannot():
    write(
        "train/cat/{u}.png",
        "train/cat/{u}.png",
        "test/{c}/{i}.png",
        "!ground_truth/dog/{i}_mask.png",
    )
    assert [images.labels.unique().tolist() for images in load("set").values()] == [[0, 1], [0]]
    assert len(for_pretraining("set", 8, "cache")[0]) == 8
    with pytest.raises(InputError, match="train has only one class, cat"):
        next(for_probe("set", 8, "cache"))


def test_lists_or_a_table_give_the_split_of_class_folders():
    write("images/{c}/{u}.png", "images/{c}/{u}.png")
    table("meta/train.txt", *rows("{c}/{u}"))
    table("meta/test.txt", *rows("{c}/{u}", 1))
    assert read() == {"train": BOTH, "test": BOTH}
    shutil.rmtree("set/meta")
    table("meta/split.csv", "image,split", *rows("{c}/{u},train"), *rows("{c}/{u},test", 1))
    assert read() == {"train": BOTH, "test": BOTH}


def test_a_table_with_two_likely_labels_asks_which(capsys):
    write("images_part_1/{u}.png", "images_part_2/{u}.png")
    table(
        "meta.csv", "case,image_id,dx,site", *rows("c{u},{u},{c},arm"), *rows("c{u},{u},{c},leg", 1)
    )
    with pytest.raises(InputError, match="--label-column dx or site or none"):
        load("set")
    assert read(label_column="DX") == {"train": {"cat": 4, "dog": 4}}
    assert read(label_column="none") == {"train": {"": 8}}
    with pytest.raises(InputError, match="no labels under 'age'; its columns are case, image_id"):
        load("set", label_column="age")


def test_class_folders_come_before_a_table_unless_it_cuts_across_them():
    write("{c}/{i}.png")
    table("meta.csv", "file,label,site", *rows("{i}.png,{dog},x"))
    assert read() == {"train": BOTH}
    table("meta.csv", "file,label", "0.png,a", "1.png,a", "2.png,b", "3.png,b")
    with pytest.raises(InputError, match="--label-column folder1 or label"):
        load("set")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", "{i}.png,{c}"),
        ("_classes.csv", "filename, cat, dog", "{i}.png, {cat}, {dog}"),
    ],
)
def test_a_table_in_each_split(name, header, row):
    write("train/{i}.png", "valid/{i}.png")
    for split in ("train", "valid"):
        table(f"{split}/{name}", header, *rows(row))
    assert read() == {"train": BOTH, "val": BOTH}


@pytest.mark.parametrize("folders", [("train", "test"), ("images", "images")])
def test_a_sample_submission_marks_test_images_and_labels_none(folders):
    write(*(f"{folder}/{{u}}.png" for folder in folders))
    table("train.csv", "id,label", *rows("{u}.png,{c}"))
    table("sample_submission.csv", "id,label", *rows("{u}.png,cat", 1))
    assert read() == read("set/train.csv") == {"train": BOTH, "test": NONE}


def test_a_table_labels_a_flat_split_beside_class_folders():
    write("train/{c}/{i}.png", "val/{i}.png")
    table("val.csv", "ImageId,Class", *rows("{i},{c}"))
    assert read() == {"train": BOTH, "val": BOTH}


def test_a_table_may_point_out_of_its_folder_and_our_predictions_are_no_labels():
    write("{i}.png", root="pictures")
    table("list.csv", "path,label", *rows("../pictures/{i}.png,{c}"))
    assert read("set/list.csv") == {"train": BOTH}
    table("../pictures/guesses.csv", "file,label,confidence", *rows("{i}.png,{c},0.9"))
    assert read("pictures") == {"train": NONE}


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        (["id,score,label", *rows("{u}.png,0.{i},{c}")], "utf-8-sig"),
        (["id;score;label", *rows("{u}.PNG;0,{i};{c}")], "utf-8"),
        (["id\tscore\tlabel", *rows("pets\\{u}\t0,{i}\t{c}")], "utf-16"),
        (["Pets, by Zoë;;", ";;", "ID;Score;Label", "", *rows("{i};0,{i}; {c} "), ";;"], "utf-8"),
        (["sep=;", "image;label;;", *rows("{i},0;{c};;")], "cp1252"),
        ([",file,label", *rows("{dog},{u}.png,{c}")], "utf-8"),
        (rows("{u}.png,{c}"), "utf-8"),
    ],
)
def test_a_label_table_however_it_was_saved(lines, encoding):
    write("pets/{u}.png")
    Path("set/labels.csv").write_text("\n".join(lines), encoding, newline="\r\n")
    assert read() == read("set/labels.csv") == {"train": BOTH}


def test_rows_with_no_image_and_images_with_no_row_are_counted(capsys):
    write("{u}.png")
    table("labels.csv", "file,label", *rows("{u}.png,{c}")[:3], "gone.png,cat", "lost.png,dog")
    assert read() == {"train": {"cat": 2, "dog": 1, "": 1}}
    said = capsys.readouterr().err
    assert "2 rows have no image, such as 'gone.png'" in said and "1 images have no row" in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"file,label\na/0.png,caf\x81\x8d\x00", "not text"),
        (b"file,label\nx.png,cat", "names an image"),
        (b"file,label\n0.png,cat", "could be a/0.png or b/0.png"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(text, cause):
    write("a/{i}.png", "b/{i}.png")
    Path("set/labels.csv").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        load("set/labels.csv")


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


NAMES = (
    "train Train_set val validation test TestData eval unlabeled images masks cat dog 0 1 x".split()
)


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_is_read_with_every_file_accounted_for_or_refused_in_one_line(seed):
    rng, outcomes, root = random.Random(seed), Counter(), Path("set")
    save("image.png", MASK)
    for _ in range(100):
        shutil.rmtree(root, ignore_errors=True)
        some, files = rng.sample(NAMES, 5), set()
        for i in range(rng.randint(1, 20)):
            ending = rng.choice([".png"] * 6 + ["_mask.png", ".txt"])
            files.add("/".join([*rng.choices(some, k=rng.randint(0, 3)), f"f{i % 12}{ending}"]))
        for name in files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).hardlink_to("image.png")
        if has_table := rng.random() < 0.4:
            lines = (f"{name},{rng.choice('ab')}" for name in sorted(files) if rng.random() < 0.8)
            table("t.csv", "file,label", *lines)
        try:
            layout = layouts.list_folder(root, Reading(8, Path("cache")))
        except InputError as error:
            outcomes["refused"] += 1
            assert "\n" not in str(error)
            continue
        outcomes["read"] += 1
        found = [name for entries in layout.splits.values() for name, _ in entries]
        found += [name for names in layout.left_out.values() for name in names]
        assert sorted(n for n in found if not (has_table and n == "t.csv")) == sorted(files)
        tops = {name.split("/")[0] for name, _ in layout.splits.get("train", ())}
        assert not ("train" in tops and tops & {"test", "val"})
        assert all(
            -1 <= y < len(layout.classes) for entries in layout.splits.values() for _, y in entries
        )
    assert outcomes["read"] > 70


def test_a_monitor_takes_the_same_choices():
    write("a/{c}/{i}.png", "b/{c}/{i}.png")
    reference, _ = for_monitor("set", label_column="folder2")
    assert list(reference.classes) == ["cat", "dog"]
