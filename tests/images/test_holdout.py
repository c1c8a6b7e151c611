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
from small_data_ssl.own import copies, holdout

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
    monkeypatch.setattr(copies, "WINDOW", 40)
    thumbnails = np.random.RandomState(0).rand(300, 16, 16, 3)
    first_copy, _ = copies.search(copies.looks_of([*thumbnails, *thumbnails[:, ::-1]]))
    assert first_copy.tolist() == [*range(300)] * 2


@pytest.mark.parametrize("frames", [20, 40, 150, 400])
def test_a_family_may_be_larger_than_any_neighbourhood_or_window(frames, monkeypatch):
    monkeypatch.setattr(copies, "WINDOW", 50)
    clips = [look(clip, noise=2)[::2, ::2] for clip in range(6) for _ in range(frames)]
    first_copy, _ = copies.search(copies.looks_of(clips))
    assert first_copy.tolist() == [clip * frames for clip in range(6) for _ in range(frames)]


def test_a_failed_search_loses_no_decoding(monkeypatch):
    write(4)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(copies, "search", None)
        load("set")
    monkeypatch.delattr(Image, "open")
    assert len(load("set")["train"]) == 4


def patients(heading="patient_id", split=lambda visit: ""):
    visits = [(p, v) for p in range(40) for v in range(3)]
    for p, v in visits:
        save(f"set/{p}_{v}.png", look(3 * p + v))  # nothing but the table ties them together
    rows = (f"{p}_{v}.png,P{p},{'ab'[p % 2]},{split(v if p < 20 else p)}" for p, v in visits)
    table(f"image,{heading},label,split", rows)


@pytest.mark.parametrize(
    ("heading", "column", "is_whole"),
    [("patient_id", None, True), ("Slide", None, True), ("donor", "donor", True)]
    + [(name, None, True) for name in ("patient_uid", "participant_id", "lesion_id")]
    + [("donor", "none", False), ("patient_id", "none", False)],
)
def test_whole_groups_are_held_out(heading, column, is_whole):
    patients(heading)
    fitted, test = holdout.for_probe(load("set", group_column=column), "set")
    assert numbers(fitted.names).isdisjoint(numbers(test.names)) == is_whole
    with pytest.raises(InputError, match="no table with groups under 'ward'"):
        load("set", group_column="ward")


def test_a_column_that_acts_as_a_group_is_asked_about_and_its_draft_keeps_it():
    patients("person")
    with pytest.raises(InputError, match="--group-column person ") as refusal:
        load("set")
    fitted, test = scored(str(refusal.value).rpartition("--data ")[2])
    assert numbers(fitted).isdisjoint(numbers(test))


def test_columns_that_rename_the_classes_or_repeat_by_chance_are_no_groups():
    write(60, "set/{i}.png")
    table("file,label,code,age", (f"{i}.png,{'ab'[i % 2]},{i % 2},{i % 58}" for i in range(60)))
    assert len(load("set")["train"].families.unique()) == 60


def test_every_group_column_holds_in_any_order():
    patients()
    before = load("set")["train"].families.tolist()
    visits = [(p, v) for p in range(40) for v in range(3)]
    table("file,patient,slide,label", (f"{p}_{v}.png,P{p},S{p}_{v % 2},{p % 2}" for p, v in visits))
    assert load("set")["train"].families.tolist() == before
    table("file,slide,patient,label", (f"{p}_{v}.png,S{p}_{v % 2},P{p},{p % 2}" for p, v in visits))
    assert load("set")["train"].families.tolist() == before
    table(
        "file,slide,patient,label",
        (f"{p}_{v}.png,S{p},{f'P{p}' * (v < 2)},{p % 2}" for p, v in visits),
    )
    assert len(load("set")["train"].families.unique()) == 40


def test_a_black_slice_joins_no_patients_even_after_a_run_has_met_it():
    patients()
    for p in range(40):
        save(f"set/{p}_2.png", 0)
    run = train(Path("set"), flags=f"{SHORT} --n 80 --batch-size 40")
    probe.main([str(run / "final.pt"), "--data", "set", "--protocol", "knn"])
    assert 12 < len(scored()[1]) == int(read_csv("runs/probe.csv")[0]["test_images"]) < 36


@pytest.mark.parametrize("count", [3, 6, 8, 10, 14, 25])
def test_few_patients_give_a_fifth_with_every_class_or_a_refusal(count):
    write(4 * count, "set/{i}.png")
    rows = (f"{i}.png,{i // 4 + 1},{i // 4 % 2}" for i in range(4 * count))
    table("file,patient_id,label", rows)
    if count < 8:
        with pytest.raises(InputError, match="split column.*--table"):
            scored()
    else:
        _, test = holdout.for_probe(load("set"), "set")
        assert 0.1 < len(test) / (4 * count) < 0.3 and set(test.labels.tolist()) == {0, 1}


@pytest.mark.parametrize("suffix", ["bmp", "jpg"])
def test_pictures_that_were_saved_again_after_pretraining_are_not_scored(suffix, monkeypatch):
    write(150)
    write(150, f"again/{{c}}/{{i}}.{suffix}")
    run, tests, divide = train(Path("set"), flags=f"{SHORT} --n 100"), [], holdout.for_probe
    write(20, "other/{c}/{i}.png", first=500)
    heir, unseen = train(Path("other"), "heir", f"{SHORT} --n 8 --init run/final.pt"), scored()[1]
    monkeypatch.setattr(holdout, "for_probe", lambda *x: tests.append(divide(*x)) or tests[-1])
    for folder in (run, heir):
        probe.main([str(folder / "final.pt"), "--data", "again", "--protocol", "knn"])
        assert numbers(tests[-1][1].names) == numbers(unseen)


def test_labels_that_came_after_pretraining_are_scored_after_the_advised_restart():
    write(100, "set/{i}.png")
    flags, command = f"{SHORT} --batch-size 40", "run/final.pt --data set --protocol knn".split()
    train(Path("set"), flags=f"{flags} --n 100")
    table("file,label", (f"{i}.png,{i % 2}" for i in range(60)))
    with pytest.raises(InputError, match="--restart"):
        probe.main(command)
    train(Path("set"), flags=f"{flags} --n 60 --restart")
    probe.main(command)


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
    """Each set has subjects with a random label, and its own mix of ways to be seen twice."""
    forms, scores = [np.asarray, np.fliplr, np.flipud, np.rot90], {}
    for seed in range(16):
        rng, rows = np.random.RandomState(seed), []
        kind, has_split = ("copies", "patient", "visitor", "frames")[seed % 4], seed % 8 > 3
        has_groups = kind in ("patient", "visitor")  # nothing says that a visitor is a group
        for subject in range(36 if kind == "frames" else 60):
            label, picture = "ab"[rng.randint(2)], look(1000 * seed + subject)[::2, ::2] // 2
            for visit in range(36 if kind == "frames" else rng.randint(2, 5)):
                if has_groups:  # these are alike, but only the table ties them together
                    pixels = picture + look(rng.randint(10**6, 10**7))[::2, ::2] // 4
                    pixels *= np.uint8(visit > 0 or seed < 8)  # in half of the sets, one is blank
                elif kind == "frames":
                    pixels = picture + rng.randint(3, size=picture.shape, dtype="u1")
                else:
                    pixels = forms[visit](picture).copy()
                suffix = rng.choice(["png", "jpg"]) if kind != "frames" else "bmp"
                save(f"set{seed}/{(name := f'{subject}_{visit}.{suffix}')}", pixels)
                is_test = subject < 16 or (visit > 0 and rng.rand() < 0.5)
                split = ("train", "test")[is_test] if has_split else ""
                rows.append(f"{name},{label},{subject if has_groups else ''},{split}")
        Path(f"set{seed}/t.csv").write_text("\n".join([f"file,label,{kind},split", *rows]))
        command = f"pixels --data set{seed} --image-size 8 --epochs 20".split()
        if kind == "visitor":
            with pytest.raises(InputError, match="--group-column visitor "):
                probe.main(command)
        probe.main(command + ["--group-column", "visitor"] * (kind == "visitor"))
        scores.setdefault(kind, []).append(float(read_csv("runs/probe.csv")[-1]["last"]))
    means = [np.mean(each) for each in scores.values()]
    assert 40 < np.mean(means) < 60 and max(means) < 70
