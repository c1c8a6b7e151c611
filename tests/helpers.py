"""Toy runs, and ways to break and compare them."""

import csv
import importlib
import math
import os
import re
from pathlib import Path

import torch

import common

ROOT = Path(__file__).parent.parent
# Any script that starts a Run is a method, so a new one is tested with no edit here.
METHODS = sorted(
    p.stem for p in ROOT.glob("*.py") if re.search(r"= common\.Run\(", p.read_text("utf-8"))
)

# Two steps an epoch: 4 steps of warm-up, 6 stable, then 5 of cooldown.
TOY = (
    "--arch micro --image-size 32 --n 16 --batch-size 8 --epochs 5 --schedule wsd --warmup-steps 4"
    " --min-cooldown-steps 5 --eval-every 1 --save-every 2 --device cpu --precision fp32"
)


def toy_flags(method, data, out, flags=""):
    narrow = ["--projector-width", "32"] if method == "barlow" else []  # faster saves
    where = ["--data", str(data), "--cache", str(data.parent / "cache")]
    return [*TOY.split(), *narrow, *where, *(["--out", str(out)] if out else []), *flags.split()]


def train(data, out="run", flags="", method="barlow"):
    script = importlib.import_module(method)
    script.main(common.parse(script.Config, toy_flags(method, data, out, flags)))
    return out and Path(out)


def train_until_killed(data, out, method, when):
    """For a child process, which dies at `when` with no chance to clean up."""
    torch.set_num_threads(1)
    common.SAVING_SHARE = math.inf
    log, syncs = common.Run.log, []

    def log_or_die(run, **values):
        log(run, **values)
        place = run.state.stage, run.state.step - run.state.first_step
        if place == {"warmup": ("main", 3), "stable": ("main", 7), "cooldown": ("cooldown", 3)}.get(
            when
        ):
            os._exit(9)

    def sync_or_die(descriptor):
        syncs.extend(Path(out).glob("last.pt.*.partial"))
        if when == "save" and len(syncs) == 4:
            os.ftruncate(descriptor, 1000)
            os._exit(9)

    common.Run.log, os.fsync = log_or_die, sync_or_die
    train(data, out, method=method)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_identical(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def assert_same_run(a, b):
    """The same files, the same log but for its clock, and the same weights, bit for bit."""
    assert sorted(os.listdir(a)) == sorted(os.listdir(b))
    logs = [[row | {"seconds": ""} for row in read_csv(run / "log.csv")] for run in (a, b)]
    assert logs[0] == logs[1]
    for path in a.glob("*.pt"):
        assert_identical(torch.load(path)["model"], torch.load(b / path.name)["model"])


def write_vtab(root, tasks, images_per_list=6):
    """A bundle in which brightness is the label, and the test list has a class of its own."""
    from PIL import Image

    for task in tasks:
        lists = {}
        for name, classes in (("train800", 2), ("val200", 2), ("test", 3)):
            (root / task / name).mkdir(parents=True)
            lists[name] = [f"{name}/{i}.png {i % classes}\n" for i in range(images_per_list)]
            for i in range(images_per_list):
                grey = (10, 240, 128)[i % classes] + i
                Image.new("L", (9, 7), grey).save(root / task / name / f"{i}.png")
        lists["train800val200"] = lists["train800"] + lists["val200"]
        for name, lines in lists.items():
            (root / task / f"{name}.txt").write_text("".join(lines))
    return root
