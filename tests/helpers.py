"""Toy runs, and ways to break and compare them."""

import contextlib
import copy
import csv
import importlib
import itertools
import math
import os
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image

import common
import probe
from small_data_ssl import checkpoints, data as datasets, keeper
from small_data_ssl.images import Reading
from small_data_ssl.own import holdout

ROOT = Path(__file__).parent.parent
# Any script with a Config and a Model is a method, so a new one is tested with no edit here.
METHODS = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")]
    if "class Model(" in path.read_text("utf-8")
)

# Two steps an epoch: 4 steps of warm-up, 6 stable, then 5 of cooldown.
TOY = (
    "--arch micro --image-size 32 --n 16 --batch-size 8 --epochs 5 --schedule wsd --warmup-steps 4"
    " --min-cooldown-steps 5 --eval-every 1 --save-every 2 --device cpu --precision fp32"
)


def toy_teacher(data):
    """An untrained convolutional encoder, which has met none of any test's images."""
    if not (path := data.parent.resolve() / "teacher.pt").exists():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            pixels = torch.randint(256, (40, 3, 16, 16), dtype=torch.uint8)
            net = common.ConvNet(16).fitted(pixels, contextlib.nullcontext())
        config = {"arch": "conv", "image_size": 16, "n": 40, "seed": 0}
        saved = {"method": "toy", "config": config, "step": 0, "epoch": 0, "pool": "pca"}
        checkpoints.save(path, saved | {"encoder": net.state_dict(), "always_mirrors": False})
    return path


def toy_flags(method, data, out, flags=""):
    # Every method runs with TOY alone. Narrow heads only make the tests faster.
    fields = vars(importlib.import_module(method).Config())
    narrow = [f"--{name.replace('_', '-')}=32" for name in fields if name.endswith("_width")]
    where = ["--data", str(data), "--cache", str(data.parent / "cache")]
    where += ["--teacher", str(toy_teacher(data))] if "teacher" in fields else []
    return [*TOY.split(), *narrow, *where, *(["--out", str(out)] if out else []), *flags.split()]


def train(data, out="run", flags="", method="barlow"):
    script = importlib.import_module(method)
    script.main(common.parse(script.Config, toy_flags(method, data, out, flags)))
    return out and Path(out)


def steer(monkeypatch, before_update=None, saving_share=None, is_noisy=False, **scores):
    """The one way in which tests reach into a run.

    `before_update(run)` is called in each step. Each of `scores` lists a column's value at each
    evaluation, and its last from then on. Unless `is_noisy`, any fall of those is a real one.
    """
    update, evaluate, count = common.Run.update, common.Run.evaluate, itertools.count()

    def scripted(run):
        i = next(count)
        return evaluate(run) | {column: x[min(i, len(x) - 1)] for column, x in scores.items()}

    if before_update:
        monkeypatch.setattr(common.Run, "update", lambda run: (before_update(run), update(run)))
    if saving_share:
        monkeypatch.setattr(keeper, "SAVING_SHARE", saving_share)
    if scores:
        monkeypatch.setattr(common.Run, "evaluate", scripted)
    if scores and not is_noisy:
        monkeypatch.setattr(common, "has_fallen", lambda *_, **__: True)


def stop_at(step, stage="main", error=KeyboardInterrupt):
    def stop(run):
        if (run.state.stage, run.state.step - run.state.first_step) == (stage, step):
            raise error

    return stop


def train_until_killed(data, out, method, when):
    """For a child process, which dies at `when` with no chance to clean up."""
    torch.set_num_threads(1)
    keeper.SAVING_SHARE = math.inf
    log, syncs = common.Run.log, []

    def log_or_die(run, **values):
        log(run, **values)
        place = run.state.stage, run.state.step - run.state.first_step
        if place == {"warmup": ("main", 3), "stable": ("main", 7), "cooldown": ("cooldown", 3)}.get(
            when
        ):
            run.keeper.writer.wait()
            os._exit(9)

    def sync_or_die(descriptor):
        syncs.extend(Path(out).glob("last.pt.*.partial"))
        if when == "save" and len(syncs) == 4:
            os.ftruncate(descriptor, 1000)
            os._exit(9)

    common.Run.log, os.fsync = log_or_die, sync_or_die
    train(data, out, method=method)


def record_steps(data, method, flags=""):
    """Each step of a toy cosine run: the model before its update and after the whole step."""
    steps, update, log = [], common.Run.update, common.Run.log

    def record_before(run):
        named = dict(run.model.named_parameters())
        groups = [(g["weight_decay"], set(g["params"])) for g in run.opt.param_groups]
        step = SimpleNamespace(before=copy.deepcopy(run.model.state_dict()), run=run)
        step.grads = {name: p.grad.clone() for name, p in named.items() if p.grad is not None}
        step.decay = {name: wd for name, p in named.items() for wd, group in groups if p in group}
        step.lr = run.opt.param_groups[0]["lr"]
        steps.append(step)
        update(run)

    def record_after(run, **values):
        steps[-1].after = copy.deepcopy(run.model.state_dict())
        log(run, **values)

    with mock.patch.multiple(common.Run, update=record_before, log=record_after):
        train(data, flags=f"--schedule cosine --epochs 2 --eval-every 0 {flags}", method=method)
    return steps


def part(state, prefix):
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


def assert_moving_average(step, teacher, student, momentum):
    """The teacher got no gradient, and moved towards the student as it was after the update."""
    old, new = part(step.before, teacher), part(step.after, student)
    expected = {name: momentum * old[name] + (1 - momentum) * new[name] for name in old}
    torch.testing.assert_close(part(step.after, teacher), expected, atol=2e-7, rtol=1e-6)
    assert old and not part(step.grads, teacher)


def assert_only_matrices_decay(step, decay):
    for name in step.grads:
        is_exempt = name.endswith("bias") or "norm" in name
        assert math.isclose(step.decay[name], 0 if is_exempt else decay), name


def scrambled(module):
    """Fresh biases are 0 and fresh attention is nearly uniform, which would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return module


def assert_same_loss(ours, theirs, inputs):
    """The value, and its gradient with respect to each input that has one."""
    inputs = [x for x in inputs if x.requires_grad]
    gradients = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (ours, theirs)]
    tolerance = {"atol": 1e-4, "rtol": 1e-3} if ours.dtype == torch.float32 else {}
    torch.testing.assert_close(ours, theirs, **tolerance)
    torch.testing.assert_close(*gradients, **tolerance)


def repaint(view, patches):
    """Other pixels in each image's own patches, given as (B, K) indices."""
    view, grid = view.clone(), view.shape[-1] // 8
    for image, indices in zip(view, patches.tolist(), strict=True):
        for row, column in (divmod(i, grid) for i in indices):
            image[:, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8].normal_()
    return view


def right_on(count):
    """A classifier's result on the toy data: so many of its 40 test images, after each epoch."""
    labels = torch.arange(40) // 10
    return probe.Fit(torch.stack([(labels + (torch.arange(40) >= n)) % 4 for n in count]))


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_identical(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def assert_same_run(a, b, but="seconds"):
    """The same files, the same log but for its clock, and the same weights, bit for bit."""
    assert sorted(os.listdir(a)) == sorted(os.listdir(b))
    logs = [[row | {"seconds": "", but: ""} for row in read_csv(run / "log.csv")] for run in (a, b)]
    assert logs[0] == logs[1]
    for path in a.glob("*.pt"):
        assert_identical(torch.load(path)["model"], torch.load(b / path.name)["model"])


def save(path, image=100, **options):
    """`image` is an Image, an array, or a grey level."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, int):
        image = Image.new("L", (8, 8), image)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def load(source, size=8, **reading):
    return datasets.one_task(str(source), Reading(size, Path("cache"), **reading))


def for_monitor(source, **reading):
    return next(datasets.for_monitor(source, Reading(8, Path("cache"), **reading)))


def for_pretraining(source, size, cache):
    return datasets.for_pretraining(str(source), Reading(size, Path(cache)))


def for_probe(source, size, cache):
    for name, splits in datasets.each_task(str(source), Reading(size, Path(cache)), ()):
        yield name, *holdout.for_probe(splits, name)


def summary(images):
    """Each image's grey level and label."""
    return list(zip(images.pixels[:, 0, 0, 0].tolist(), images.labels.tolist(), strict=True))


def write_vtab(root, tasks, images_per_list=6):
    """A bundle in which brightness is the label, and the test list has a class of its own."""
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


def drawn(figure):
    """What a matplotlib figure holds: panel -> line -> x -> y."""

    def title(axes):
        return axes.get_title().replace("\n", " ").replace(" +", "+")

    return {
        title(axes): {
            line.get_label(): dict(zip(*line.get_data(), strict=True)) for line in axes.lines
        }
        for axes in figure.axes
    }


def run_script(path, arguments):
    with mock.patch.object(sys, "argv", [str(path), *arguments]):
        runpy.run_path(str(path), run_name="__main__")


def run_command(line):
    """A job of run_all.sh, with its Python steps in this process."""
    for step in line.split(" && "):
        program, *words = (w for w in shlex.split(step) if not w.startswith("PYTHONPATH="))
        if program == "touch":
            Path(words[0]).touch()
        elif program != "cd":
            run_script(words[0], words[1:])
