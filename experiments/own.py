"""From your own images to an answer: which encoder to use, and whether more images would help."""

import os
import shlex
from argparse import SUPPRESS
from itertools import chain, product
from pathlib import Path
from typing import Any

from experiments import plan
from experiments.ours import CONV
from experiments.plan import Figure, Plan, folder, pretrain, probe, tool
from small_data_ssl import data, machine
from small_data_ssl.cli import CACHE, InputError, Parser, note
from small_data_ssl.disk import atomic, digest
from small_data_ssl.images import Images, Reading
from small_data_ssl.own import check, holdout
from small_data_ssl.pretrained import TIMM, timm_model
from small_data_ssl.scores import MOST_DRAWN
from small_data_ssl.tables import read_text

PRETRAINED = "vit_small_patch16_224.dino"
READING = "--label-column", "--bands", "--group-column"
RECIPES = {"CPU": "--recipe small", "GPU": "--schedule cosine --warmup-steps 100"}
SIDES = {"CPU": 32, "GPU": 64}
STEPS = {"CPU": 1200, "GPU": 12_000}


def choose_sizes(count: int, is_labelled: bool) -> list[int]:
    """All images, a quarter and a sixteenth. Without labels nothing could score the smaller."""
    smaller = [count // share for share in (16, 4) if is_labelled and count // share >= 10]
    given = plan.sizes(" ".join(map(str, [*smaller, count])))
    return sorted({count if n == "all" else int(n) for n in given})


def choose_shots(train: Images) -> list[int]:
    fewest = int(train.labels.unique(return_counts=True)[1].min())
    return [shots for shots in (10, 50) if shots <= fewest] or [fewest]


def downloaded_model() -> list[str]:
    if not (name := os.getenv("PRETRAINED", PRETRAINED)):
        return []
    try:
        timm_model(name := TIMM + name.removeprefix(TIMM))
    except InputError as error:
        note(f"own: leaving out the pretrained baseline: {error}")
        return []
    return [name]


def claim(results: Path, path: str, splits: dict[str, Images]) -> None:
    """One folder holds the results of one set of images, under one recipe."""
    flags = [word for word in plan.words("FLAGS") if word not in ("--restart", "--resume")]
    mark = digest([(split, x.identity()) for split, x in splits.items()], flags, os.getenv("STEPS"))
    file, is_forced = results / "source.txt", flags != plan.words("FLAGS")
    has_results = file.exists() and file.stat().st_size and any(results.glob("*/final.pt"))
    if has_results and (earlier := read_text(file).partition(" "))[0] != mark:
        if not is_forced:
            other = f"other images, labels, FLAGS or STEPS, from {earlier[2]}"
            raise InputError(f"{results} holds the results of {other}; set OUT to another folder")
        if (table := results / "probe.csv").exists():  # its scores would get a verdict of their own
            table.rename(table.with_stem(f"probe_{digest(table.read_bytes())}"))
    with atomic(file) as partial:
        partial.write_text(f"{mark} {path}", encoding="utf-8", errors="backslashreplace")


def own(results: Path, path: str) -> Plan:
    parser = Parser(allow_abbrev=False, argument_default=SUPPRESS)
    for name in ("--cache", "--device", *READING):  # these of FLAGS matter here too
        parser.add_argument(name, dest=name)
    given = vars(parser.parse_known_args(plan.words("FLAGS"))[0])
    device = "CPU" if machine.pick_device(given.pop("--device", "auto")).type == "cpu" else "GPU"
    choices: list[Any] = [given.get(name) for name in READING]
    how = Reading(SIDES[device], Path(given.get("--cache", CACHE)), *choices)
    reading = [*chain(*given.items())]
    splits = data.one_task(path, how)
    note("\n".join(check.report(splits, path)))
    claim(results, path, splits)

    holdout.require_train(splits, path)
    is_labelled = len(splits["train"].labelled().labels.unique()) > 1
    sizes = choose_sizes(len(holdout.for_pretraining(splits, path)[0]), is_labelled)
    seeds, methods = plan.seeds("42 43" if is_labelled else "42"), plan.methods("frugal")
    flags = [*RECIPES[device].split(), *plan.equal_updates(STEPS[device], evaluations=12)]
    note(f"own: {' '.join(methods)} on the {device}, with {' '.join(map(str, flags))}")
    note(f"own: on {', '.join(map(str, sizes))} images, with seeds {' '.join(seeds)}")
    runs = [*product(sizes, seeds, methods)]
    if is_labelled:
        train, test = holdout.for_probe(splits, path)
        shots, model = choose_shots(train), downloaded_model()
        note(f"own: scored on {len(test)} images, with labels for {shots[-1]} of a class")
        yield Figure("verdict", results / "curves.png", "--no-published")
        if len(train.classes) <= MOST_DRAWN:
            yield Figure("confusions", results / "confusions.png")
    else:
        yield Figure("log", results / "log.png")
        yield f"{results} has each run's features, and neighbours that show what they find alike."
        yield "With no labels, nothing was scored. Some 15 in each class would give a verdict."
        yield f"To add labels, fill in: python prepare.py {shlex.quote(path)} --table labels.csv"

    flags += ["--save-every", 100_000]
    for i, (n, seed, method) in enumerate(runs):
        run = folder(results, method, n, seed)
        is_conv = (method, device) == ("frugal", "CPU")
        yield pretrain(method, n, seed, run, *flags, *CONV.split() * is_conv, data=path)
        if is_labelled:
            scored = [run / "final.pt", *[run / "epoch_0000.pt"] * (n == sizes[0])]
            baselines = ["colour", "patches", *model] * (i == 0)
            labels = [*reading, "--shots", *shots, "--draws", 5]
            yield probe(results, path, *scored, *baselines, *labels)
        else:
            own = "" if len(runs) == 1 else f"_{run.name}"
            features, neighbours = results / f"features{own}.npz", results / f"neighbours{own}.png"
            yield probe(results, path, run / "final.pt", *reading, "--export", features)
            yield tool("plot.py", "neighbours", run / "final.pt", "--out", neighbours)
