"""Plotnikov 2026, "Reducing Data in Visual AI: I-JEPA", with its own mask sampler."""

from pathlib import Path

from experiments.plan import ALL_SIZES, Plan, count, folder, grid, pretrain, probe, sizes, variable

DEPTHS = 6, 1  # the usual predictor, and the bottleneck
AUGMENTED = "--jitter", 0.25, "--blur"


def ijepa(
    results: Path, n: str, seed: str, depth: int, tag: str, *flags: object, files: str = "final.pt"
) -> Plan:
    """One run, and a probe of those of its files."""
    run = folder(results.parent, f"ijepa-depth{depth}{tag}", n, seed)
    yield pretrain("ijepa", n, seed, run, "--masks", "official", "--predictor-depth", depth, *flags)
    scored = [run / name for name in files.split()]
    yield probe(results, variable("CIFAR"), *scored, "--protocol", "cifar10-ijepa")


def bottleneck(results: Path) -> Plan:
    """Figure 1."""
    for n, seed, depth in grid(ALL_SIZES, "0 1 2 3", DEPTHS):
        yield from ijepa(results, n, seed, depth, "")


def predictor(results: Path) -> Plan:
    """Tables 1 and 2."""
    for n, seed in grid("32000", "0"):
        for depth in (1, 2, 3, 6):
            yield from ijepa(results, n, seed, depth, "")
        for depth in (1, 6):
            yield from ijepa(results, n, seed, depth, "-wide", "--predictor-width", 384)


def small(results: Path) -> Plan:
    """Table 3."""
    for n, seed, depth in grid(ALL_SIZES, "0", DEPTHS):
        yield from ijepa(results, n, seed, depth, "-small", "--arch", "small")


def snapshots(results: Path) -> Plan:
    """Table 4."""
    for n, seed in grid("100000", "0 1 2 3"):
        yield from ijepa(results, n, seed, 1, "", files="epoch_*.pt")


def augmentation(results: Path) -> Plan:
    """Table 5, and the same for ViT-Small at the first size."""
    for n, seed in grid("16000 32000", "0"):
        yield from ijepa(results, n, seed, 6, "")
        yield from ijepa(results, n, seed, 6, "-augmented", *AUGMENTED)
        if n == sizes("16000")[0]:
            yield from ijepa(results, n, seed, 6, "-small", "--arch", "small")
            yield from ijepa(results, n, seed, 6, "-small-augmented", "--arch", "small", *AUGMENTED)


def updates(results: Path) -> Plan:
    """Table 6 and Figure 2: as many updates as 300 epochs of 100,000 images."""
    steps = ["--steps", count("STEPS", 58_500)]
    for n, seed, depth in grid("16000 32000", "0", DEPTHS):
        yield from ijepa(results, n, seed, depth, "")
        yield from ijepa(results, n, seed, depth, "-updates", *steps, files="epoch_*.pt final.pt")


def diagnostics(results: Path) -> Plan:
    """Table 7."""
    for n, seed, depth in grid("32000", "0", DEPTHS):
        yield from ijepa(results, n, seed, depth, "-monitored", "--monitor", variable("CIFAR"))


def early_stopping(results: Path) -> Plan:
    """Table 8."""
    for n, seed, depth in grid("16000 32000 64000 100000", "0", DEPTHS):
        yield from ijepa(results, n, seed, depth, "")
        yield from ijepa(results, n, seed, depth, "-early", "--patience", 50)


TARGETS = [bottleneck, predictor, small, snapshots, augmentation, updates, diagnostics]
TARGETS += [early_stopping]
