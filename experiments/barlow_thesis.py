"""Olerinskiy 2026, "How Does the Downstream Accuracy of Barlow Twins Scale with Pre-training Set
Size?". Targets share their runs, so those lie beside `results` and not in it.
"""

from itertools import product
from pathlib import Path

from experiments import plan
from experiments.plan import ALL_SIZES, SIX, Figure, Job, Plan, grid, probe, variable


def train(results: Path, method: str, tag: str, n: str, seed: str, *flags: object) -> Job:
    run = plan.folder(results.parent, method + tag, n, seed)
    return plan.pretrain(method, n, seed, run, "--save-every", 0, *flags)


def curves(results: Path) -> Plan:
    """Figures 1 and 4 and Table 2, and the I-JEPA thesis' Figure 3."""
    cifar, seen = variable("CIFAR"), set()
    seeds, sizes = plan.seeds("42 43 44"), plan.sizes(ALL_SIZES)
    for seed, n, method in product(seeds, sizes, plan.methods(SIX)):  # a whole curve comes first
        masks = ["--masks", "official"] * (method == "ijepa")  # the thesis' own
        yield (job := train(results, method, "-official" * bool(masks), n, seed, *masks))
        scored = [job.run / "final.pt", *["random"] * (seed not in seen), "--seed", seed]
        seen.add(seed)
        yield probe(results, cifar, *scored, "--protocol", "cifar10-ijepa", "cifar10-barlow")
        yield probe(results, variable("VTAB"), *scored)
        # Standardised too, or else MAE is judged by its features' scale.
        yield probe(results, cifar, *scored, "--protocol", "cifar10-barlow", "--standardize")


def lr(results: Path) -> Plan:
    """Table 1."""
    for n, seed, rate in grid("8000", "42", ("1e-4", "3e-4", "5e-4", "7e-4", "1.5e-3")):
        yield train(results, "barlow", f"-lr{rate}", n, seed, "--lr", rate)


def overtraining(results: Path) -> Plan:
    """Figures 5 and 2."""
    jobs = [train(results, "barlow", "", n, seed) for n, seed in grid("1000", "42 43 44")]
    yield from jobs
    yield Figure("schedule", results / "schedule.png", inputs=tuple(job.run for job in jobs[:1]))


def selection(results: Path) -> Plan:
    """Figure 6."""
    vtab = variable("VTAB")
    flags = "--monitor", vtab, "--monitor-every", 8
    for n, seed in grid(ALL_SIZES, "42 43 44"):
        yield (job := train(results, "barlow", "-two-monitors", n, seed, *flags))
        yield probe(results, vtab, job.run / "final.pt", job.run / "final_monitor.pt")


TARGETS = curves, lr, overtraining, selection
