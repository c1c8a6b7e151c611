"""Sets as people lay them out: what each reads as, or why it is refused and how to go on.

An image's grey level tells its class: cat 60, dog 120. In a pattern, {c} is the class, {i} the
image's number of four, and {u} a number that no other pattern has. A leading ! makes masks.
"""

import random
import shlex
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import load, save

import prepare
from small_data_ssl.cli import InputError
from small_data_ssl.images import Reading
from small_data_ssl.own import layouts

GREY = {"cat": 60, "dog": 120}
MASK = np.tri(8, dtype=np.uint8) * 255
BOTH, TWICE, NONE = {"cat": 2, "dog": 2}, {"cat": 4, "dog": 4}, {"": 4}
ONE, TEST, VAL = {"train": BOTH}, {"train": BOTH, "test": BOTH}, {"train": BOTH, "val": BOTH}


def rows(pattern, *places):
    return [
        pattern.format(c=c, i=i, u=f"{10 * p + i:03d}", cat=1 - i % 2, dog=i % 2)
        for p in places or [0]
        for i, c in enumerate(["cat", "dog"] * 2)
    ]


def table(name, *lines):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text("\n".join(lines), encoding="utf-8")


def write(patterns, tables=None):
    for p, pattern in enumerate(shlex.split(patterns)):
        for i, name in enumerate(rows(pattern.lstrip("!"), p)):
            save(f"set/{name}", MASK if pattern[0] == "!" else [*GREY.values()][i % 2] + i)
    for name, lines in (tables or {}).items():
        table(name, *lines)


def read(source="set", **reading):
    """Each split's count of each class, once the pixels have borne out the labels."""
    found = {}
    for split, images in load(source, **reading).items():
        names = ["" if label < 0 else images.classes[label] for label in images.labels.tolist()]
        for name, grey in zip(names, images.pixels[:, 0, 0, 0].tolist(), strict=True):
            assert 0 <= grey - GREY.get(name, grey) < 4 and grey != 255
        found[split] = dict(Counter(names))
    return found


def classes(*names, each=4):
    return {"train": dict.fromkeys(names, each)}


def case(patterns, expected, tables=None, source="set", column=None):
    return pytest.param(patterns, tables, source, column, expected, id=patterns[:60])


ONE_HOT = ["filename, cat, dog", *rows("{i}.png, {cat}, {dog}")]
SUBMITTED = {
    "train.csv": ["id,label", *rows("{u}.png,{c}")],
    "sample_submission.csv": ["id,label", *rows("{u}.png,cat", 1)],
}
READS_AS = [
    # Split folders
    case("seg_train/seg_train/{c}/{i}.png seg_test/seg_test/{c}/{i}.png seg_pred/{i}.png", TEST),
    case("train_set/{c}/{i}.png test_set/{c}/{i}.png", TEST),
    case("x/TrainingData/{c}/{i}.png x/TESTSET/{c}/{i}.png", TEST),
    case("'Train Data/{c}/{i}.png' 'Final Test/{c}/{i}.png'", TEST),
    case("train/{c}/{i}.png eval/{c}/{i}.png", VAL),
    case("train/{i}.png val/{i}.png eval/{i}.png", {"train": NONE, "val": NONE, "test": NONE}),
    case("images/train2017/{i}.png images/val2017/{i}.png", {"train": NONE, "val": NONE}),
    case("{c}/train/{i}.png {c}/test/{i}.png", TEST),
    case("{c}/{i}.png test/{c}/{i}.png", TEST),
    case("images/{i}.png test/{i}.png", {"train": NONE, "test": NONE}),
    case("train/{c}/{i}.png train2/{c}/{i}.png val/{c}/{i}.png", VAL),
    case("train/{c}/{i}.png test/{c}/{i}.png unlabeled/{i}.png", TEST | {"train": BOTH | NONE}),
    case("{c}/{i}.png Unlabelled/{i}.png", {"train": BOTH | NONE}),
    case("images_part_1/{u}.png images_part_2/{u}.png", {"train": {"": 8}}),
    # Masks
    case("images/{i}.png !masks/{i}.png", {"train": NONE}),
    case("JPEGImages/{i}.png !SegmentationClass/{i}.png", {"train": NONE}),
    case("img/img_{i}.png !mask/m{i}.png", {"train": NONE}),
    case("{c}/{i}.png !{c}/{i}_mask.png !{c}/{i}_mask_1.png", ONE),
    case("train/img/{i}.png !train/gt/{i}.png val/img/{i}.png", {"train": NONE, "val": NONE}),
    # Classes with the names of other things
    case("mask/{i}.png no_mask/{i}.png", classes("mask", "no_mask")),
    case("mask/{u}.png hat/{u}.png", classes("mask", "hat")),
    case("label/{i}.png bottle/{i}.png cap/{i}.png", classes("label", "bottle", "cap")),
    case("masks/{i}.png hats/{i}.png wigs/{i}.png", classes("masks", "hats", "wigs")),
    case("control/{i}.png test/{i}.png", classes("control", "test")),
    case("valid/{i}.png invalid/{i}.png", classes("valid", "invalid")),
    case("runs/{i}.png walks/{i}.png", classes("runs", "walks")),
    case("1/{i}.png 10/{i}.png 2/{i}.png", classes("1", "10", "2")),
    case("NA/{i}.png =1/{i}.png a,b/{i}.png 1.0/{i}.png", classes("NA", "=1", "a,b", "1.0")),
    # Tables and lists
    case("{i}.png", ONE, {"t.csv": ["file,species", *rows("{i}.png,{c}")]}),
    case("{i}.png", ONE, {"t.csv": ["file,patient_id,dx", *rows("{i}.png,P{i},{c}")]}),
    case("{i}.png", {"train": NONE}, {"t.csv": ["file,patient_id", *rows("{i}.png,P{cat}")]}),
    case("{i}.png", {"train": NONE}, {"t.csv": ["file,label,confidence", *rows("{i}.png,{c},1")]}),
    case("{c}/{i}.png", ONE, {"meta.csv": ["file,label,site", *rows("{i}.png,{dog},x")]}),
    case("{c}/{i}.png", ONE, {"meta.csv": ["file,age,site", *rows("{i}.png,{i},x")]}),
    case(
        "{i}.png",
        {"train": {"0": 1, "1": 1, "": 2}},
        {"t.csv": ["file,label", "0.png,0", "1.png,1.0", "2.png,NA", "3.png,#N/A"]},
    ),
    case(
        "{i}.png",
        {"train": {"Red fox": 3, "hare": 1}},
        {"t.csv": ["file,label", "0,Red fox", "1,red fox", "2,Red\u00a0fox", "3,hare"]},
    ),
    case(
        "images/{c}/{u}.png images/{c}/{u}.png",
        TEST,
        {"meta/train.txt": rows("{c}/{u}"), "meta/test.txt": rows("{c}/{u}", 1)},
    ),
    case(
        "images/{c}/{u}.png images/{c}/{u}.png",
        TEST,
        {"split.csv": ["image,split", *rows("{c}/{u},train"), *rows("{c}/{u},test", 1)]},
    ),
    case(
        "'a/my {u}.png' 'a/my {u}.png'",
        VAL,
        {"meta/train.txt": rows("a/my {u}.png {c}"), "meta/val.txt": rows("a/my {u}.png {c}", 1)},
    ),
    case(
        "train/{i}.png valid/{i}.png",
        VAL,
        {f"{x}/_classes.csv": ONE_HOT for x in ("train", "valid")},
    ),
    case(
        "train/{i}.png",
        ONE,
        {"train/metadata.jsonl": rows('{{"file_name": "{i}.png", "label": "{c}"}}')},
    ),
    case("train/{u}.png test/{u}.png", {"train": BOTH, "test": NONE}, SUBMITTED),
    case("img/{u}.png img/{u}.png", {"train": BOTH, "test": NONE}, SUBMITTED, "set/train.csv"),
    case(
        "img/{u}.png img/{u}.png",
        {"train": BOTH, "test": NONE},
        {
            "train.csv": ["id,age,target", *rows("{u},9,{c}")],
            "test.csv": ["id,age", *rows("{u},9", 1)],
        },
    ),
    case("train/{c}/{i}.png val/{i}.png", VAL, {"val.csv": ["ImageId,Class", *rows("{i},{c}")]}),
    case(
        "../far/{i}.png", ONE, {"t.csv": ["path,label", *rows("../far/{i}.png,{c}")]}, "set/t.csv"
    ),
    case(
        "day1/{i}.png day2/1.png",
        {"train": {"dog": 1}},
        {"t.csv": ["file,label", *rows("day2/{i}.png,{c}")]},
        "set/t.csv",
    ),
    case(unicodedata.normalize("NFD", "é{i}.png"), ONE, {"t.csv": rows("é{i}.png,{c}")}),
    case("{u}.png", ONE, {"t.csv": rows("{u}.png  0.5      {c}")}, column="column3"),
    case(
        "VOC/JPEGImages/f{u}.png VOC/JPEGImages/f{u}.png example.png",
        {"train": NONE, "val": NONE},
        {
            "VOC/train.txt": rows("f{u}"),
            "VOC/val.txt": rows("f{u}", 1),
            "test.csv": ["filename,kind,xmin", *rows("f{u}.png,seed,3", 0, 1)],
        },
        column="none",
    ),
    case(
        "train/pets/{c}/{i}.png test/pets/{c}/{i}.png icons/{c}.png",
        TEST,
        {f"{x}.txt": rows(x + "/pets/{c}/{i}.png, {c}, 0") for x in ("train", "test")}
        | {"classes.csv": ["Item,Kind,Icon", "cat,pet,icons/cat.png", "dog,pet,icons/dog.png"]},
        column="column2",
    ),
]


@pytest.mark.parametrize(("patterns", "tables", "source", "column", "expected"), READS_AS)
def test_reads_as(patterns, tables, source, column, expected):
    """And the table that prepare.py writes gives the same images, with the same labels."""
    write(patterns, tables)
    assert read(source, label_column=column) == expected
    flags = ["--label-column", column] if column else []
    prepare.main([source, *flags, *"--image-size 8 --cache cache --table out/test.csv".split()])
    first, again = load(source, label_column=column), load("out/test.csv")
    assert first.keys() == again.keys()
    for split, images in first.items():
        assert images.classes == again[split].classes
        for name in ("keys", "labels", "families"):
            assert vars(images)[name].tolist() == vars(again[split])[name].tolist()


SITES = "north/{c}/{i}.png south/{c}/{i}.png"
SIGNS = "north/sign{cat}7/{u}.png south/sign{cat}7/{u}.png"
PATHS = [f"{script}/sign{i}7" for script in ("north", "south") for i in (0, 1)]
TWO = {"t.csv": ["file,dx,site", *rows("{i}.png,{c},arm")]}
BATCHES = {f"Labels of Batch {i}.csv": ["image ID,class", *rows("{i},{c}")] for i in (1, 2)}
ACROSS = {"t.csv": ["file,label", "0.png,a", "1.png,a", "2.png,b", "3.png,b"]}
REGIONS = {"t.csv": ["file,label", "0.png,NA", "1.png,EU", "2.png,NA", "3.png,EU"]}
MASSES = {"t.csv": ["file,mass", *rows("{u}.png,{u}.5", *range(6))]}
# The last but one is a value of --label-column that the error names, or None for its draft.
IS_REFUSED = [
    (SITES, None, "folder2", {"train": TWICE}),
    (SITES, None, "folder1", classes("north", "south")),
    (SIGNS, None, "folders", classes(*PATHS, each=2)),
    (SIGNS, None, None, classes(*PATHS, each=2)),
    ("Dataset/{c}/{i}.png Examples/{c}.png", None, "folder2", {"train": BOTH | {"": 2}}),
    ("Dataset/{c}/{i}.png Examples/{c}.png", None, None, {"train": BOTH | {"": 2}}),
    ("Dataset/{u}.png Examples/{u}.png", None, "none", {"train": {"": 8}}),
    ("pics/{u}.png " * 6 + "logo/a.png", None, "none", {"train": {"": 25}}),
    ("train/{i}.png test_tube/{i}.png", None, "folder1", classes("train", "test_tube")),
    ("toy_train/{i}.png test_tube/{i}.png", None, None, classes("toy_train", "test_tube")),
    ("{c}/{i}.bmp !{c}/{i}.png", None, None, ONE),
    ("raw/{i}.png masks/{i}.png", None, None, {"train": NONE}),
    ("hat/{i}.png mask/{i}.png", None, "folder1", classes("hat", "mask")),
    ("{i}.png", TWO, "dx", ONE),
    ("{i}.png", TWO, "none", {"train": NONE}),
    ("{i}.png", REGIONS, None, classes("NA", "EU", each=2)),
    ("{u}.png " * 6, MASSES, "none", {"train": {"": 24}}),
    ("{c}/{i}.png", ACROSS, "label", classes("a", "b", each=2)),
    ("{c}/{i}.png", ACROSS, "folder1", ONE),
    ("'Batch 1/{i}.png' 'Batch 2/{i}.png'", BATCHES, "class", {"train": TWICE}),
    ("a/{i}.png b/{i}.png", {"t.csv": rows("{i}.png,{c}")}, "folder1", classes("a", "b")),
    (
        "img/{u}.png " * 3 + "a.png",
        {"test.csv": rows("{u}.png,{c}", 0, 1, 2)},
        None,
        {"train": {"": 13}},
    ),
]


@pytest.mark.parametrize(("patterns", "tables", "column", "expected"), IS_REFUSED)
def test_is_refused_with_advice_that_works(patterns, tables, column, expected):
    write(patterns, tables)
    with pytest.raises(InputError) as refusal:
        load("set")
    said, _, draft = str(refusal.value).rpartition("--data ")
    if column:
        assert column in said.partition("--label-column ")[2].replace(".", " ").split()
    assert (read(label_column=column) if column else read(draft)) == expected
    assert Path(draft).exists() and ("--export" in said) == (tables is MASSES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   "])
@pytest.mark.parametrize("style", ["plain", "capitals", "empty rows", "title"])
def test_one_table_gives_one_result_however_it_was_saved(encoding, separator, style):
    write("images/{u}.png images/{u}.png")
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
    assert read() == read("set/labels.csv") == TEST


@pytest.mark.parametrize(
    "lines",
    [
        ["id;score;label", *rows("{u}.PNG;0,{i};{c}")],
        ["id\tscore\tlabel", *rows("pets\\{u}\t0,{i}\t{c}")],
        ["Pets, by Zoë;;", ";;", "ID;Score;Label", "", *rows("{i};0,{i}; {c} "), ";;"],
        ["sep=;", "image;label;;", *rows("{i},0;{c};;")],
        [",file,label", *rows("{dog},{u}.png,{c}")],
        rows("{u}.png,{c}"),
    ],
)
def test_a_spreadsheet_may_have_changed_the_files_names(lines):
    write("pets/{u}.png", {"labels.csv": lines})
    assert read() == read("set/labels.csv") == ONE


def test_rows_with_no_image_and_images_with_no_row_are_counted(capsys):
    write("{u}.png", {"t.csv": [*rows("{u}.png,{c}")[:3], "gone.png,cat", "lost.png,dog"]})
    assert read() == {"train": {"cat": 2, "dog": 1, "": 1}}
    said = capsys.readouterr().err
    assert "gone.png" in said and "003.png" in said


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        (b"file,label\na/0.png,caf\x81\x8d\x00", None, "not text"),
        (b"file,label\nx.png,cat", None, "names an image"),
        (b"file,label\n0.png,cat", None, "a/0.png or b/0.png"),
        (b"file,label\na/0.png,cat", "age", "'age'.* file, label"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(text, column, cause):
    write("a/{i}.png b/{i}.png")
    Path("set/labels.csv").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        load("set/labels.csv", label_column=column)


NAMES = "train Train_set val test TestData eval unlabeled images masks cat dog 0 1 x".split()


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_becomes_a_table_in_which_every_file_is_accounted_for(seed):
    rng, settled, root = random.Random(seed), 0, Path("set")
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
        if rng.random() < 0.4:
            lines = (f"{name},{rng.choice('ab')}" for name in sorted(files) if rng.random() < 0.8)
            table("t.csv", "file,label", *lines)
        layout = layouts.list_folder(root, Reading(8, Path("cache")))
        assert sorted(e.file for e in layout.entries if e.file != "t.csv") == sorted(files)
        assert {e.label for e in layout.entries} <= {"", *layout.classes}
        if not layout.doubt:
            used = (e for e in layout.entries if e.split == "train" and not e.left_out)
            tops, settled = {e.file.split("/")[0] for e in used}, settled + 1
            assert not ("train" in tops and tops & {"test", "val"})
    assert settled > 40
