"""The plan of `run_all.sh own PATH`: a recipe to suit the device and the images, and its cost.

It prints one value a line, which run_all.sh reads.
"""

import os
import shlex
import sys
from pathlib import Path

from small_data_ssl import machine
from small_data_ssl.images import sources
from small_data_ssl.images.store import Images, Reading
from small_data_ssl.plumbing import InputError, Parser, digest, launch, note, read_text
from small_data_ssl.training.pretrained import TIMM, timm_model

PRETRAINED = "vit_small_patch16_224.dino"
BUDGET = {"cpu": 400_000, "gpu": 3_000_000}  # images seen by all of a method's runs together
SECONDS = {"cpu": (0.0012, 0.12), "gpu": (0.0004, 0.005)}  # an image: in training; in PRETRAINED


def choose_sizes(count: int, is_labelled: bool) -> list[int]:
    """All images, a quarter and a sixteenth. Without labels nothing could score the smaller."""
    if given := os.getenv("SIZES"):
        if not all(size.isdecimal() or size == "all" for size in given.split()):
            raise InputError(f"SIZES holds numbers or the word all, not '{given}'")
        return sorted({count if size == "all" else int(size) for size in given.split()})
    smaller = [count // share for share in (16, 4) if is_labelled and count // share >= 10]
    return [*smaller, count]


def choose_shots(train: Images) -> list[int]:
    fewest = int(train.labels.unique(return_counts=True)[1].min())
    return [shots for shots in (10, 50) if shots <= fewest] or [fewest]


def pretrained_baseline() -> str:
    if (name := os.getenv("PRETRAINED", PRETRAINED)) == "":
        return ""
    try:
        timm_model(name := TIMM + name.removeprefix(TIMM))
    except InputError as error:
        note(f"own: leaving out the pretrained baseline: {error}")
        return ""
    return name


def claim(results: Path, path: str, splits: dict[str, Images]) -> None:
    """One folder holds the results of one set of images."""
    mark = digest([(split, x.fingerprint(), x.labels.tolist()) for split, x in splits.items()])
    file = results / "source.txt"
    if file.exists() and (earlier := read_text(file).partition(" "))[0] != mark:
        other = f"other images or labels, from {earlier[2]}"
        raise InputError(f"{results} holds the results of {other}; set OUT to another folder")
    results.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{mark} {path}", encoding="utf-8", errors="backslashreplace")


def main(path: str, results: str) -> None:
    parser = Parser(allow_abbrev=False)
    for name in ("--label-column", "--bands", "--epochs"):
        parser.add_argument(name, default="")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cache", default="data")
    flags, _ = parser.parse_known_args(shlex.split(os.getenv("FLAGS", "")))
    device = "cpu" if machine.pick_device(flags.device).type == "cpu" else "gpu"
    how = Reading(flags.label_column or None, flags.bands or None)
    splits = sources.one_task(path, 32 if device == "cpu" else 64, flags.cache, how)
    count = len(sources.pretraining_split(splits, path)[0])
    shots, held, scored, baseline = [], 0, 0, ""
    if len(splits["train"].labelled().labels.unique()) > 1:
        train, test = sources.probing_split(splits, path)
        shots, baseline = choose_shots(train), pretrained_baseline()
        held = len(test)
        scored = held + min(len(train), 5 * shots[-1] * len(train.labels.unique()))
    claim(Path(results), path, splits)

    sizes = choose_sizes(count, bool(shots))
    seeds = os.getenv("SEEDS") or ("42 43" if shots else "42")
    methods = os.getenv("METHODS") or "frugal"
    images = sum(sizes) * len(seeds.split())
    epochs = (
        int(flags.epochs)
        if flags.epochs.isdecimal()
        else min(200, max(3, BUDGET[device] // images))
    )
    runs = len(sizes) * len(seeds.split()) * len(methods.split())
    train_cost, baseline_cost = SECONDS[device]
    seconds = images * epochs * len(methods.split()) * train_cost + 15 * runs
    seconds += scored * baseline_cost if baseline else 0
    network = "a small ViT at 32 pixels" if device == "cpu" else "ViT-Tiny at 64 pixels"
    note(f"own: {methods} with {network}, on the {device.upper()}, for {epochs} epochs")
    note(f"own: on {', '.join(map(str, sizes))} images, with seeds {seeds}")
    if shots:
        note(f"own: scored with {' and '.join(map(str, shots))} labels a class, on {held} images")
    note(f"own: this should take about {round(seconds / 60) + 1} minutes")
    plan = methods, " ".join(map(str, sizes)), seeds, epochs, device, " ".join(map(str, shots))
    print(
        *plan,
        len(splits["train"].classes),
        baseline,
        flags.label_column,
        flags.bands,
        flags.cache,
        sep="\n",
    )


if __name__ == "__main__":
    launch(lambda: main(*sys.argv[1:]))
