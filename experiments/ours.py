"""Our own experiments, for a CPU: each method's small recipe, on one small ViT."""

import os
from itertools import product
from pathlib import Path

from experiments import plan
from experiments.plan import SIX, Figure, Job, Plan, folder, pretrain, probe, tool, variable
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


CONV = "--arch conv --lr 8e-3 --min-crop 0.15 --max-crop 0.6 --mix 0 --no-mild"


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
    cifar, how = variable("CIFAR"), ["--protocol", "cifar10-barlow"]
    quiet = "--eval-every 0 --save-every 100000".split()
    for seed, n in product(seeds, sizes):
        teacher, run = folder(results, "teacher", n, seed), folder(results, "student", n, seed)
        flags = f"--recipe small {CONV} --steps {plan.count('STEPS', 2400)}".split()
        first = pretrain("frugal", n, seed, teacher, *flags, *quiet)
        flags = ["--mirror", "--steps", str(plan.count("STEPS", 1500)), *quiet]
        yield plan.after(
            first, pretrain("student", n, seed, run, *flags, "--teacher", teacher / "final.pt")
        )
        yield probe(results, cifar, run / "final.pt", *how, "--pool", "mean")
        yield probe(
            results, cifar, teacher / "final.pt", *how, "--pool", "mirror", table="parts.csv"
        )
        if os.getenv("VTAB"):  # only if given, as it is a large download
            yield probe(
                results, variable("VTAB"), run / "final.pt", "--standardize", table="tasks.csv"
            )


# A few hundred steps on `shapes` need a quicker teacher, and have time for one block only. Most
# of such a picture is a fine pattern, which MAE can paint only if it sees more of it.
ON_SHAPES = {
    "mae": "--decoder-depth 1 --mask-ratio 0.5 --min-crop 0.7",
    "ijepa": "--predictor-depth 1 --momentum 0.9",
}
PICTURES = {"barlow": "views correlation", "dino": "attention", "mae": "reconstructions"}


def on_shapes(method: str, n: str, seed: str, run: Path, *flags: object) -> Job:
    recipe = ["--recipe", "small", *ON_SHAPES.get(Path(method).name, "").split()]
    return pretrain(method, n, seed, run, *recipe, *flags, data="shapes")


def demo(results: Path) -> Plan:
    """The five methods on generated shapes: offline, in under ten minutes."""
    yield Figure("curves", results / "curves.png", CURVES)
    yield Figure("scores", results / "scores.png")
    yield Figure("log", results / "log.png")
    sizes, seeds = plan.sizes("125 500 2000"), plan.seeds("42")
    budget = plan.equal_updates(300, evaluations=8)
    for n, seed, method in product(sizes, seeds, plan.methods("barlow dino ijepa moco mae")):
        run, name, is_largest = folder(results, method, n, seed), Path(method).name, n == sizes[-1]
        yield on_shapes(method, n, seed, run, *budget, "--save-every", 2 if is_largest else 0)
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


EXERCISES = {  # each chapter's runs beside the healthy one, and what they change
    "barlow": {"collapsed": "--redundancy-weight 0", "wide": "--projector-width 1024"},
    "moco": {"collapsed": "--temperature 10", "shortcut": "--min-crop 1 --max-crop 1 --no-colour"},
    "dino": {
        "collapsed": "--teacher-temperature 1",
        "no-centre": "--no-sinkhorn --no-linear-head --centre-momentum 1",
    },
    "mae": {
        "collapsed": "--lr 1",
        "hard": "--mask-ratio 0.9",
        "early-noise": "--deficit 0:6",
        "late-noise": "--deficit 18:6",
    },
    "ijepa": {"collapsed": "--momentum 0", "frozen-teacher": "--momentum 1"},
    "frugal": {"warm": "--temperature 1"},
}


def course(results: Path) -> Plan:
    """The exercises and the pictures of docs/course. METHODS picks a chapter."""
    yield Figure("ends", results / "ends.png")
    (n, *_), seeds = plan.sizes("1000"), plan.seeds("42 43")
    images = Path(variable("PICTURES", results))
    budget = "--epochs 24 --eval-every 3 --save-every 2"
    for method in plan.methods(SIX):
        exercises = {"healthy": ""} | EXERCISES.get(method, {})
        for seed, name in product(seeds, exercises):
            run = results / f"{method}_{name}_seed{seed}"
            yield on_shapes(method, n, seed, run, *budget.split(), *exercises[name].split())
            untrained = [run / "epoch_0000.pt"] if name == "healthy" else []
            yield probe(results, "shapes", run / "final.pt", *untrained, *FEW_LABELS)
            if (method, name) == ("mae", "healthy"):
                yield plan.fisher(run, "--batches", 4)
        if "collapsed" in exercises:
            good, bad = (results / f"{method}_{x}_seed{seeds[0]}" for x in ("healthy", "collapsed"))
            yield Figure("health", images / f"{method}_health.png", "", (good, bad))
            for picture in PICTURES.get(method, "views").split():
                yield Figure(picture, images / f"{method}_{picture}.png", "", (good / "final.pt",))
    if (stored := ROOT / "results").exists():  # an installed copy has no measured results
        yield from stored_figures(stored, images)


FIVE = "'barlow:Barlow Twins' moco:MoCo dino:DINO mae:MAE ijepa:I-JEPA"
THREE = "'barlow:Barlow Twins' moco:MoCo mae:MAE"


def stored_figures(stored: Path, images: Path) -> Plan:
    """The figures of the README and the manual, from the tables under results/."""
    flags = f"{CURVES} --task cifar10 --series {FIVE} frugal:Frugal 'pixels:raw pixels' patches"
    flags += " --size 5.6 4.8 --title 'A small ViT on a CPU: CIFAR-10 linear probe, three seeds'"
    yield Figure("curves", images / "curves.png", flags, (stored / "laptop/probe.csv",))
    flags = "--score last --series 'frugal:our convolutional encoder' patches"
    flags += " --title 'CIFAR-10 linear probe, three seeds'"
    yield Figure("record", images / "record.png", flags, (stored / "record/probe.csv",))
    yield Figure("peaks", images / "peaks.png", "", (*sorted(stored.glob("frugal/n*_seed*")),))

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
