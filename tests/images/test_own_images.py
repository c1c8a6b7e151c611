"""A user's own folder: colour, large sets, export, interruptions, and jobs side by side."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import METHODS, ROOT, assert_same_run, for_pretraining, read_csv, toy_flags, train
from PIL import Image

import common
import probe
from small_data_ssl import augment, disk, images as store, scores
from small_data_ssl.cli import InputError
from small_data_ssl.own import holdout


@pytest.mark.parametrize("method", METHODS)
def test_no_colour_leaves_every_value_as_it_was(method):
    script, flat = importlib.import_module(method), torch.tensor([0.9, 0.6, 0.2]).view(1, 3, 1, 1)
    extra = {"jitter": 1} if method == "ijepa" else {}
    for colour in (True, False):
        model = script.Model(script.Config(arch="micro", image_size=32, colour=colour, **extra))
        views = [x for x in model.views(flat.expand(40, 3, 32, 32)) if x.is_floating_point()]
        change = max((view - augment.normalize(flat)).abs().max() for view in views)
        assert (change < 1e-4) == (not colour or method in ("mae", "extras.student"))


@pytest.mark.parametrize("method", METHODS)
def test_any_orientation_shows_all_eight_and_the_default_two(method):
    script, ramp = importlib.import_module(method), torch.arange(32) / 32
    image = torch.stack([ramp.expand(32, 32), ramp[:, None].expand(32, 32), torch.zeros(32, 32)])
    for chosen, expected in ((False, 2), (True, 8)):
        cfg = script.Config(arch="micro", image_size=32, colour=False, any_orientation=chosen)
        view = script.Model(cfg).views(image.expand(200, 3, 32, 32))[0]
        view = view.flatten(0, -4)[:, :2]
        slopes = torch.cat(
            [view[..., 0, -1] - view[..., 0, 0], view[..., -1, 0] - view[..., 0, 0]], 1
        )
        assert len((slopes.sign() * (slopes.abs() > 0.01)).unique(dim=0)) == expected


def test_uneven_classes_of_any_names_and_sizes_train(capsys):
    for name, count in {"très rare": 1, "B 2": 6, "a.b": 11}.items():
        Path("scans", name).mkdir(parents=True)
        for i in range(count):
            Image.new("RGB", (5 + 40 * i, 300 // (i + 1)), (i, 0, 9)).save(
                f"scans/{name}/é {i}.jpg"
            )
    run = train(Path("scans"), flags="--n 9 --batch-size 250 --epochs 1 --min-cooldown-steps 1")
    said = capsys.readouterr().err
    assert "shrinks from 250 to 9" in said
    assert read_csv(run / "log.csv")[-1]["phase"] == "cooldown"


def test_a_set_far_larger_than_memory_is_read_a_batch_at_a_time():
    """ImageNet at 224 pixels, 193 GB, as one image repeated."""
    count, image = 1_281_167, np.random.RandomState(0).randint(256, size=(3, 224, 224), dtype="u1")
    pixels = np.broadcast_to(image, (count, 3, 224, 224))
    rows = torch.arange(count)
    images = store.Images(pixels, rows, rows // 5 % 1000, rows.numpy(), rows, rows)
    train, val = holdout.for_pretraining({"train": images}, "set")
    reference, queries = store.halves(val)
    train = train.labelled().to(torch.device("cpu"))
    assert (len(train), len(reference), len(queries)) == (count * 4 // 5, 5000, 5000)
    assert train.store is pixels and (next(train.split(4)).numpy() == image).all()


def test_features_and_distances_go_in_bounded_chunks(monkeypatch):
    sizes, cdist = [], torch.cdist
    encoder = torch.nn.Conv2d(3, 1, 1, stride=224)
    encoder.register_forward_hook(lambda _, x, __: sizes.append(len(x[0])))
    common.features(encoder, torch.zeros(100, 3, 224, 224, dtype=torch.uint8))
    assert sizes == [40, 40, 20]
    monkeypatch.setattr(torch, "cdist", lambda a, b: sizes.append(len(a) * len(b)) or cdist(a, b))
    x = torch.arange(1e6)[:, None] / 1e6
    assert common.knn_accuracy(x, (x[:, 0] > 0.5).long(), x[:60], torch.zeros(60)) == 100
    assert max(sizes) <= 50_000_000


@pytest.mark.parametrize("method", ["barlow", "ijepa"])
def test_export_gives_each_file_its_own_feature(method, data, finished):
    shutil.copytree(data, "set")
    shutil.copy(data / "val/class1/0.png", "set/train/unlabelled.png")
    Path("set/train/class0/broken.png").touch()
    path = finished(method) / "final.pt"
    probe.main([str(path), "--data", "set", "--export", "features.npz"])
    out, encoder = np.load("features.npz"), common.load_encoder(torch.load(path))
    assert len(set(out["names"])) == len(out["features"]) == 121 and not Path("runs").exists()
    for name, split, label in (
        ("test/class2/7.png", "test", 2),
        ("train/unlabelled.png", "train", -1),
    ):
        i = list(out["names"]).index(name)
        pixels = np.array(Image.open(f"set/{name}").resize((32, 32), Image.Resampling.BILINEAR))
        expected = encoder(augment.normalize(torch.tensor(pixels).permute(2, 0, 1)[None] / 255))
        torch.testing.assert_close(torch.tensor(out["features"][i]), expected[0], atol=1e-4, rtol=0)
        assert (out["splits"][i], out["labels"][i]) == (split, label)
    assert out["classes"].tolist() == ["class0", "class1", "class2", "class3"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("random random --export a.npz", "takes one checkpoint"),
        ("random --export final.pt", "writes a .npz file"),
        ("random --protocol finetune --layers", "frozen features"),
        ("random --teacher a.pt", "needs --protocol distill"),
        ("random --protocol distill", "needs a --teacher"),
        ("random --tasks eurosat", "has no task 'eurosat', only pictures"),
    ],
)
def test_flags_that_do_not_fit_are_refused(data, flags, cause):
    with pytest.raises(InputError, match=cause):
        probe.main([*flags.split(), "--data", str(data), "--arch", "micro"])


def test_a_damaged_test_image_is_named_and_counted(data, capsys):
    shutil.copytree(data, "set")
    Path("set/test/class3/4.png").write_text("<html>")
    probe.main("random --data set --arch micro --image-size 8 --protocol knn".split())
    assert "class3/4.png" in capsys.readouterr().err.replace("\\", "/")
    assert read_csv("runs/probe.csv")[0]["test_images"] == "39"


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_leaves_a_run_that_resumes(data, finished):
    command = [
        sys.executable,
        ROOT / "barlow.py",
        *toy_flags("barlow", data, "run", "--epochs 9999 --compile off"),
    ]
    waits = "import signal, runpy, sys; sys.argv.pop(0); sys.path.insert(0, sys.argv.pop(0)); "
    waits += "signal.signal(signal.SIGINT, signal.default_int_handler); import common, time; "
    waits += "update = common.Run.update; common.Run.update = lambda run: "
    waits += "(print(flush=True), time.sleep(99)) if run.state.step == 7 else update(run); "
    waits += "runpy.run_path(sys.argv[0], run_name='__main__')"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([command[0], "-c", waits, ROOT, *command[1:]], **options) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        said = child.stderr.read()
    assert child.returncode == 130 and "interrupted" in said and "Traceback" not in said
    assert_same_run(train(data), finished("barlow"))


def die_while_decoding(folder, data):
    os.chdir(folder)
    os.fsync = lambda _: os._exit(9)
    for_pretraining(str(data), 8, "cache")


def test_the_cache_survives_a_kill(processes, tmp_path, data):
    child = processes.Process(target=die_while_decoding, args=(tmp_path, data))
    child.start()
    child.join()
    assert child.exitcode == 9 and any(Path("cache").rglob("*.partial"))
    after, fresh = (for_pretraining(str(data), 8, cache)[0] for cache in ("cache", "fresh"))
    assert torch.equal(after.pixels, fresh.pixels) and not any(Path("cache").rglob("*.partial"))


def busy_job(folder, archive, name):
    os.chdir(folder)
    images = for_pretraining(archive, 8, "cache")[0]
    row = dict.fromkeys(scores.IDENTITY, "") | {"n": images.fingerprint(), "best": 1, "last": 1}
    row["method"] = "barlow"
    for i in range(25):
        scores.add(row | {"checkpoint": f"{name}{i}"}, Path("scores.csv"))


def test_jobs_side_by_side_share_a_cache_and_a_table(processes, tmp_path, data):
    archive = shutil.make_archive("set", "zip", data)
    children = [processes.Process(target=busy_job, args=(tmp_path, archive, c)) for c in "abc"]
    for child in children:
        child.start()
    for child in children:
        child.join()
    rows, expected = read_csv("scores.csv"), for_pretraining(str(data), 8, "fresh")[0]
    assert len({row["checkpoint"] for row in rows}) == 75
    assert {row["n"] for row in rows} == {str(expected.fingerprint())}


def hold(folder):
    with disk.locked(folder / "run/last.pt"):
        (folder / "held").touch()
        time.sleep(2.5)
        (folder / "held").write_text("untouched" * (not (folder / "run/log.csv").exists()))


def test_a_second_job_waits_for_a_runs_folder(processes, tmp_path, data):
    child = processes.Process(target=hold, args=(tmp_path,))
    child.start()
    while child.is_alive() and not Path("held").exists():
        time.sleep(0.01)
    run = train(data, flags="--steps 1 --schedule cosine --eval-every 0")
    child.join()
    assert Path("held").read_text() == "untouched" and (run / "final.pt").exists()
