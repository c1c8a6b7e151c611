"""No scored image has been seen. Each picture here is like no other, but for its copies."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    for_monitor,
    for_pretraining,
    for_probe,
    load,
    read_csv,
    save,
    steer,
    train,
    write_vtab,
)
from PIL import Image

import barlow
import common
import probe
from small_data_ssl.cli import InputError
from small_data_ssl.own import holdout

SHORT = "--epochs 1 --min-cooldown-steps 1"


def look(i, noise=0):
    rng = np.random.RandomState(i)
    image = Image.fromarray(rng.randint(256, size=(3, 3, 3), dtype="u1")).resize((32, 32), 2)
    return (np.array(image) + noise * np.random.randn(32, 32, 3)).clip(0, 255).astype("u1")


def write(count, pattern="set/{c}/{i}.png", first=0):
    for i in range(first, first + count):
        save(pattern.format(c="ab"[i % 2], i=i), look(i))


def table(header, rows):
    Path("set/t.csv").write_text("\n".join([header, *rows]))


def scored(source="set"):
    ((_, fitted, test),) = for_probe(source, 8, "cache")
    return set(fitted.names), set(test.names)


def numbers(names):
    return {Path(name).stem.split("_")[0] for name in names}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("{c}/{i}_copy.png", lambda x: x),
        ("{c}/{i}_again.jpg", lambda x: x),
        ("{c}/{i}_mirrored.png", np.fliplr),
        ("{c}/{i}_turned.png", np.rot90),
        ("{c}/{i}_large.png", lambda x: x.repeat(2, axis=0).repeat(2, axis=1)),
        ("unlabeled/{i}_copy.png", lambda x: x),
    ],
)
def test_copies_stay_on_one_side(name, change):
    write(100)
    for i in range(100):
        save("set/" + name.format(c="ab"[i % 2], i=i), change(look(i)).copy())
    test, (pool, monitored) = numbers(scored()[1]), for_pretraining("set", 8, "cache")
    assert 10 < len(test) < 32 and len(test | numbers(pool.names)) == 100
    assert not test & numbers([*pool.names, *monitored.names, *scored()[0]])


def test_pictures_from_a_fixed_camera_are_no_copies():
    for i in range(100):
        save(f"set/{i % 2}/{i}.png", look(0, noise=3))
    assert len(load("set")["train"].families.unique()) == 100


def test_copies_are_found_in_a_set_of_many_windows(monkeypatch):
    monkeypatch.setattr(holdout, "WINDOW", 40)
    thumbnails = np.random.RandomState(0).rand(300, 16, 16, 3)
    pairs = holdout.near_copies(np.concatenate([thumbnails, thumbnails[:, ::-1]]))
    assert {tuple(sorted(pair)) for pair in pairs} == {(i, i + 300) for i in range(300)}


def patients(heading="patient_id", split=lambda visit: ""):
    visits = [(p, v) for p in range(40) for v in range(3)]
    for p, v in visits:
        save(f"set/{p}_{v}.png", look(3 * p + v))  # nothing but the table ties them together
    rows = (f"{p}_{v}.png,P{p},{'ab'[p % 2]},{split(v if p < 20 else p)}" for p, v in visits)
    table(f"image,{heading},label,split", rows)


@pytest.mark.parametrize(
    ("heading", "column", "is_whole"),
    [("patient_id", None, True), ("Slide", None, True), ("donor", "donor", True)]
    + [("donor", None, False), ("patient_id", "none", False)],
)
def test_whole_groups_are_held_out(heading, column, is_whole):
    patients(heading)
    fitted, test = holdout.for_probe(load("set", group_column=column), "set")
    assert numbers(fitted.names).isdisjoint(numbers(test.names)) == is_whole
    with pytest.raises(InputError, match="no table with groups under 'ward'"):
        load("set", group_column="ward")


def test_a_given_split_loses_the_test_images_of_training_patients(capsys):
    patients(split=lambda x: "test" if x == 2 or x >= 30 else "train")
    assert numbers(scored()[1]) == set(map(str, range(30, 40)))
    assert "20 of its 50 test images" in capsys.readouterr().err


def test_a_test_split_of_copies_is_refused_but_a_papers_stays_whole():
    write(40, "set/train/{c}/{i}.png")
    write(40, "set/test/{c}/{i}.jpg")
    with pytest.raises(InputError, match="40 of its 40 test images"):
        scored()
    assert len(scored(write_vtab(Path("bundle"), ["cifar"]))[1]) == 6  # two of them are copies
    assert len(scored(write_vtab(Path("own"), ["mine"]))[1]) == 4


def test_neither_a_new_file_nor_other_labels_nor_the_size_moves_an_image():
    write(100, "set/{i}.png")
    table("file,label,site", (f"{i}.png,{i % 2},{i % 3}" for i in range(100)))
    test = scored()[1]
    save("set/!first.png", look(999))
    other = holdout.for_probe(load("set", 16, label_column="site"), "set")[1]
    assert set(other.names) == test


def test_the_hold_out_has_the_sets_own_mix():
    for i in range(1000):
        save(f"set/{'ab'[i % 10 < 3]}/{i}.png", look(i))
    test = [name[0] for name in scored()[1]]
    assert 160 < len(test) < 240 and test.count("a") / len(test) == pytest.approx(0.7, abs=0.07)


@pytest.mark.parametrize("splits", ["", "train val", "train test", "train val test"])
def test_no_monitor_meets_a_scored_image(splits):
    for k, split in enumerate(splits.split() or ["."]):
        write(40, f"set/{split}/{{c}}/{{i}}.png", first=100 * k)
    met = [*for_pretraining("set", 8, "cache"), *for_monitor("set")]
    assert all(len(images) and scored()[1].isdisjoint(images.names) for images in met)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("data_split", "train test"), ("fold", "Training TEST"), ("is_valid", "False True")],
)
def test_a_split_column_of_any_name(heading, cells):
    write(20, "set/{i}.png")
    rows = [f"{i}.png,{'ab'[i % 2]},{cells.split()[i >= 12]}" for i in range(20)]
    table(f"file,kind,{heading}", rows)
    assert numbers(scored()[1]) == set(map(str, range(12, 20)))


def test_an_unknown_split_is_refused_by_name():
    write(20, "set/{i}.png")
    splits = ["train"] * 12 + ["test"] * 7 + ["tset"]
    table("file,label,part", (f"{i}.png,{i % 2},{split}" for i, split in enumerate(splits)))
    with pytest.raises(InputError, match="the split 'tset'"):
        load("set")


def test_what_a_run_met_before_the_images_had_labels_is_not_scored():
    write(200)
    write(100, "flat/{i}.png")
    run = train(Path("flat"), flags=f"{SHORT} --n 100 --batch-size 50")
    probe.main([str(run / "final.pt"), "--data", "set", "--protocol", "knn"])
    unseen = [number for number in numbers(scored()[1]) if int(number) >= 100]
    heir = train(Path("set"), "heir", f"{SHORT} --init run/final.pt")  # its weights met them too
    probe.main([str(heir / "final.pt"), "--data", "set", "--protocol", "knn"])
    assert {row["test_images"] for row in read_csv("runs/probe.csv")} == {str(len(unseen))}


def test_a_run_that_was_held_out_by_place_opens_but_is_scored_only_on_new_images():
    """An earlier release made this run, of 32 images, and its monitor used the other 8."""
    shutil.unpack_archive(ROOT / "tests/held_by_place.zip")
    (last,) = Path("runs").glob("*/last.pt")
    assert common.load_encoder(last)(torch.zeros(1, 3, 8, 8)).shape == (1, 64)
    with pytest.raises(InputError, match="test/"):
        probe.main([str(last), "--data", "set", "--protocol", "knn"])
    flags = "--data set --arch micro --image-size 8 --projector-width 8 --batch-size 8 --epochs 2"
    flags += f" --min-cooldown-steps 1 --n 16 --out {last.parent}"
    with pytest.raises(InputError, match="--restart"):
        barlow.main(common.parse(barlow.Config, f"{flags} --resume".split()))
    shutil.copytree("set", "both/train")
    for i in range(20):
        save(f"both/test/{'ab'[i % 2]}/{i}.png", look(i))
    probe.main([str(last), "--data", "both", "--protocol", "knn"])
    assert read_csv("runs/probe.csv")[0]["test_images"] == "20"
    assert barlow.main(common.parse(barlow.Config, f"{flags} --restart".split())).log


def test_a_rare_class_wins_its_knn_and_a_flat_one_throws_no_training_away(capsys):
    for name, count, tint in (("sound", 250, (190, 70, 70)), ("cracked", 40, (70, 190, 70))):
        for i in range(count):
            save(f"set/{name}/{i}.png", np.random.normal(tint, 12, (8, 8, 3)).astype("u1"))
    run = train(Path("set"), flags="--image-size 8")
    assert {row["knn"] for row in read_csv(run / "log.csv")} == {"100.0"}
    assert "cooldown from step 10" in capsys.readouterr().err


@pytest.mark.parametrize(("late", "step"), [(45, 10), (5, 2)])
def test_only_a_fall_beyond_the_noise_rewinds(data, monkeypatch, late, step):
    steer(monkeypatch, is_noisy=True, knn=[0, 60, late])  # one standard error is 11 points
    assert torch.load(train(data) / "final.pt")["step"] == step + 5


def test_random_labels_score_chance_whatever_the_copies_and_groups():
    """Each set has 60 subjects, with a random label, and a random mix of ways to be seen twice."""
    forms, scores = [np.asarray, np.fliplr, np.flipud, np.rot90], []
    for seed in range(12):
        rng, rows = np.random.RandomState(seed), []
        has_groups, has_split = seed % 2, seed % 4 > 1
        for subject in range(60):
            label = "ab"[rng.randint(2)]
            for visit in range(rng.randint(1, 5)):
                pixels = look(1000 * seed + subject) // 2
                if has_groups:  # alike, but no copy: only the table ties these together
                    pixels = pixels + look(rng.randint(10**6, 10**7)) // 4
                name = f"{subject}_{visit}.{rng.choice(['png', 'jpg'])}"
                save(f"set{seed}/{name}", (pixels if has_groups else forms[visit](pixels)).copy())
                is_test = subject < 20 or (visit > 0 and rng.rand() < 0.5)
                split = ("train", "test")[is_test] if has_split else ""
                rows.append(f"{name},{label},{subject if has_groups else ''},{split}")
        Path(f"set{seed}/t.csv").write_text("\n".join(["file,label,patient,split", *rows]))
        probe.main(f"pixels --data set{seed} --image-size 8".split())
        scores.append(float(read_csv("runs/probe.csv")[-1]["last"]))
    assert 40 < np.mean(scores) < 60 and max(scores) < 90
