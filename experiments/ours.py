"""Our own experiments, for a CPU: each method's small recipe, on one small ViT."""

import os
import shlex
from itertools import product
from pathlib import Path

from experiments import plan
from experiments.plan import SIX, Figure, Plan, folder, pretrain, probe, tool, variable
from small_data_ssl.cli import extra
from small_data_ssl.scripts import ROOT

CURVES = "--no-published"
FEW_LABELS = "--shots 10 --draws 5".split()


def laptop(results: Path) -> Plan:
    """The README's curves. Every size has the same budget, and rewinds to its best kNN."""
    yield Figure("curves", results / "curves.png", CURVES)
    sizes, methods = plan.sizes("50 250 1000 4000 16000"), plan.methods(SIX)
    flags = ["--recipe", "small", "--schedule", "wsd", *plan.equal_updates(4000, evaluations=20)]
    for n, seed, method in product(sizes, plan.seeds("42 43 44"), methods):
        run = folder(results, method, n, seed)
        yield pretrain(method, n, seed, run, *flags, "--save-every", 100_000)
        scored: list[object] = [run / "final.pt"]
        if n == sizes[0]:  # these are the same at every size
            scored += [run / "epoch_0000.pt", *["pixels", "patches"] * (method == methods[0])]
        scored += ["--seed", seed, "--standardize"]
        yield probe(results, variable("CIFAR"), *scored, "--protocol", "linear-10k")
        if os.getenv("VTAB"):  # only if given, as it is a large download
            yield probe(results, variable("VTAB"), *scored)


FOR_CONVS = "--lr 8e-3 --min-crop 0.15 --max-crop 0.6 --mix 0 --no-mild"
CONV = f"--arch conv {FOR_CONVS}"


def record(results: Path) -> Plan:
    """Our best recipe, by the Barlow thesis' own probe. parts.csv has the other poolings."""
    yield Figure("record", results / "curves.png", "--score last")
    sizes, cifar = plan.sizes("250 1000 4000 16000"), variable("CIFAR")
    flags = f"--recipe small {CONV} --steps {plan.count('STEPS', 2400)} --eval-every 0".split()
    for n, seed in product(sizes, plan.seeds("42 43 44")):
        run, how = folder(results, "frugal", n, seed), ["--protocol", "cifar10-barlow"]
        yield pretrain("frugal", n, seed, run, *flags, "--save-every", 100_000)
        mirror = ["--pool", "mirror"]  # CIFAR-10's classes do not depend on left and right
        yield probe(results, cifar, final := run / "final.pt", *how, *mirror)
        if n == ("1000" if "1000" in sizes else sizes[0]):
            yield probe(results, cifar, twin := run / "epoch_0000.pt", *how, *mirror)
            yield probe(results, cifar, "patches", "--arch", "conv", "--seed", seed, *how)
            yield probe(results, cifar, twin, final, *how, "--pool", "mean", table="parts.csv")
            for pool in ("pca", "grid"):
                yield probe(results, cifar, final, *how, "--pool", pool, table="parts.csv")


def sprint(results: Path) -> Plan:
    """The Barlow thesis' own ViT, taught by the record's network. parts.csv has the comparisons."""
    yield Figure("record", results / "curves.png", "--score last", (results / "probe.csv",))
    seeds, sizes = plan.seeds("42 43 44"), plan.sizes("250 1000 4000 16000")
    for seed, n in product(seeds, sizes):
        yield from taught_vit(results, n, seed, CONV, teacher_steps=2400, student_steps=1500)
        if (seed, n) == (seeds[0], "4000"):  # one run also shows where the points come from
            run = folder(results, "student", n, seed)
            yield by_the_thesis(results, run / "final.pt", "cls")
            for pool in ("mean", "cls"):
                yield by_the_thesis(results, run / "epoch_0000.pt", pool)


def sprint_long(results: Path) -> Plan:
    """The sprint with a wider teacher, which trains for longer if it has more images."""
    yield Figure("record", results / "curves.png", "--score last", (results / "probe.csv",))
    for seed, n in product(plan.seeds("42 43 44"), plan.sizes("1000 16000")):
        batch, steps = (50, 3000) if n != "all" and int(n) <= 1000 else (100, 7000)
        wide = f"--arch conv-wide {FOR_CONVS} --temperature 0.15 --batch-size {batch}"
        yield from taught_vit(results, n, seed, wide, teacher_steps=steps, student_steps=1800)


def taught_vit(
    results: Path, n: str, seed: str, teacher_flags: str, teacher_steps: int, student_steps: int
) -> Plan:
    """One point of a sprint: the teacher, then the ViT, and then their scores."""
    quiet = "--eval-every 0 --save-every 100000".split()
    teach = f"--recipe small {teacher_flags} --steps {plan.count('STEPS', teacher_steps)}".split()
    learn = ["--mirror", "--steps", plan.count("STEPS", student_steps), *quiet]
    teacher, run = folder(results, "teacher", n, seed), folder(results, "student", n, seed)
    first = pretrain("frugal", n, seed, teacher, *teach, *quiet)
    second = pretrain("student", n, seed, run, *learn, "--teacher", teacher / "final.pt")
    yield plan.after(first, second)
    yield by_the_thesis(results, final := run / "final.pt", "mean", "probe.csv")
    yield by_the_thesis(results, teacher / "final.pt", "mirror")
    if os.getenv("VTAB"):  # only if given, as it is a large download
        yield probe(results, variable("VTAB"), final, "--standardize", table="tasks.csv")


def by_the_thesis(
    results: Path, weights: Path, pool: str, table: str = "parts.csv"
) -> plan.Command:
    how = "--protocol", "cifar10-barlow", "--pool", pool
    return probe(results, variable("CIFAR"), weights, *how, table=table)


# The demo's short runs need a faster teacher, and have time for a decoder or predictor of one block
# only. An image of `shapes` is mostly a fine pattern, which MAE can predict only if it sees more.
ON_SHAPES = {
    "mae": "--decoder-depth 1 --mask-ratio 0.5 --min-crop 0.7",
    "ijepa": "--predictor-depth 1 --momentum 0.9",
}
PICTURES = {"barlow": "views correlation", "dino": "attention", "mae": "reconstructions"}


def demo(results: Path) -> Plan:
    """The five methods on generated shapes: offline, in under ten minutes."""
    yield Figure("curves", results / "curves.png", CURVES)
    yield Figure("scores", results / "scores.png")
    yield Figure("log", results / "log.png")
    sizes, seeds = plan.sizes("125 500 2000"), plan.seeds("42")
    budget = plan.equal_updates(300, evaluations=8)
    for n, seed, method in product(sizes, seeds, plan.methods("barlow dino ijepa moco mae")):
        run, name, is_largest = folder(results, method, n, seed), Path(method).name, n == sizes[-1]
        flags = ["--recipe", "small", *ON_SHAPES.get(name, "").split(), *budget]
        flags += ["--save-every", 2 if is_largest else 0]
        yield pretrain(method, n, seed, run, *flags, data="shapes")
        untrained = [run / "epoch_0000.pt", "pixels"] if is_largest else []
        yield probe(results, "shapes", run / "final.pt", *untrained, *FEW_LABELS)
        if is_largest and seed == seeds[0]:
            pictures = f"views {PICTURES.get(name, '')}" + " neighbours" * (name == "barlow")
            for picture in dict.fromkeys(pictures.split()):
                out = results / f"{name}_{picture}.png"
                yield tool("plot.py", picture, run / "final.pt", "--out", out)
            if name == "barlow":
                yield plan.fisher(run, "--batches", 4)
                yield Figure("fisher", results / "fisher.png", CURVES)


EXERCISES = {  # each chapter's broken runs, and the flags that break them
    "barlow": {"collapsed": "--redundancy-weight 0"},
    "moco": {"shortcut": "--min-crop 1 --max-crop 1 --no-colour"},
    "dino": {
        "no-sharpening": "--teacher-temperature 1",
        "no-centring": "--no-sinkhorn --no-linear-head --centre-momentum 1",
    },
    "mae": {"high-rate": "--lr 1"},
    "ijepa": {"frozen-teacher": "--momentum 1"},
}


def course(results: Path) -> Plan:
    """The exercises of docs/course. METHODS picks a chapter, and PICTURES redraws the docs."""
    yield Figure("ends", results / "ends.png")
    (n, *_), seeds = plan.sizes("4000"), plan.seeds("42 43")
    labelled = "shapes" if variable("DATA") == "shapes" else variable("CIFAR")
    for method in plan.methods(" ".join(EXERCISES)):
        flags = ["--recipe", "small", *plan.equal_updates(600, evaluations=3), "--save-every", 1000]
        flags += ["--momentum", 0.95] * (method == "ijepa")  # a short run needs a faster teacher
        exercises = {"healthy": ""} | EXERCISES[method] if method in EXERCISES else {"own": ""}
        runs = []
        for seed, name in product(seeds, exercises):
            runs.append(run := results / f"{method}_{name}_seed{seed}")
            yield pretrain(method, n, seed, run, *flags, *exercises[name].split())
            untrained = [] if exercises[name] else [run / "epoch_0000.pt"]
            yield probe(results, labelled, run / "final.pt", *untrained, "--protocol", "linear-10k")
        yield Figure("health", results / f"{method}_health.png", "", (*runs,))
    if images := variable("PICTURES"):
        yield from method_pictures(ROOT / "results", Path(images))
        yield from stored_figures(ROOT / "results", Path(images))


def method_pictures(stored: Path, images: Path) -> Plan:
    """Each chapter's views, on matplotlib's public-domain photograph, and its full-size run."""
    photo = Path(extra("matplotlib", "PICTURES").get_data_path(), "sample_data/grace_hopper.jpg")
    on_photo = shlex.join(["--data", str(photo)])
    for method in ("barlow", "dino", "ijepa"):
        yield Figure("views", images / f"{method}_views.png", on_photo, (ROOT / f"{method}.py",))
    mae = stored / "laptop/weights/mae.pt"
    yield Figure("reconstructions", images / "mae_reconstructions.png", on_photo, (mae,))
    for method in EXERCISES:
        runs = sorted(stored.glob(f"h100/{method}*_seed*"))
        size = "--size 10 5.6" if method == "dino" else "--size 10 3.2"  # DINO has five panels
        yield Figure("health", images / f"{method}_health.png", size, (*runs,))


FIVE = "'barlow:Barlow Twins' moco:MoCo dino:DINO mae:MAE ijepa:I-JEPA"
THREE = "'barlow:Barlow Twins' moco:MoCo mae:MAE"


def stored_figures(stored: Path, images: Path) -> Plan:
    """The figures of the README and the manual, from the tables under results/."""
    flags = f"{CURVES} --task cifar10 --series {FIVE} frugal:Frugal 'pixels:raw pixels' patches"
    flags += " --size 5.6 4.8 --title 'A small ViT on a CPU: CIFAR-10 linear probe, three seeds'"
    yield Figure("curves", images / "curves.png", flags, (stored / "laptop/probe.csv",))
    flags = "--score last --series 'student:our ViT-Tiny' 'frugal:our convolutional encoder'"
    flags += " patches --title 'CIFAR-10 linear probe'"
    tables = stored / "sprint/probe.csv", stored / "record/probe.csv"
    yield Figure("record", images / "record.png", flags, tables)

    runs = sorted(stored.glob("h100/*_seed*"))
    flags = f"--task cifar10 --series {FIVE} --size 5.6 4.8"
    flags += " --title 'ViT-Tiny on a GPU: CIFAR-10 linear probe, one seed'"
    inputs = *runs, *(run / "probe_cifar.csv" for run in runs)
    yield Figure("checkpoints", images / "transfer.png", flags, inputs)
    runs = [stored / f"h100/{method}_n4000_seed43" for method in ("barlow", "moco", "mae")]
    inputs = *runs, *(run / name for run in runs for name in ("probe_cifar.csv", "probe.csv"))
    flags = f"--series {THREE} --protocol linear-10k+standardized"
    yield Figure("checkpoints", images / "checkpoints.png", flags, inputs)
    yield Figure("fisher", images / "traces.png", f"{CURVES} --series {THREE}", (*runs,))
