"""The critical-periods paper: on ViT-Tiny, or with SCALE=paper on its own models."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from experiments import plan
from experiments.plan import Command, Figure, Job, Plan, folder, pretrain, probe, variable

Point = tuple[str, ...]  # size, seed, method

AT_SCALE = "--image-size 224 --batch-size 1024 --eval-every 10 --warmup-steps 12500"
CROPS = "--min-crop 0.4 --small-crops 8 --small-size 96"
PAPER_RECIPES = {
    "simclr": "--arch resnet50 --min-crop 0.08 --blur",
    "vicreg": "--arch resnet50 --min-crop 0.08 --blur --projector-width 8192",
    "dino": f"--arch base {CROPS} --strong-views --teacher-temperature 0.07 --prototypes 65536"
    " --head-width 2048",
    "mae": "--arch base --lr 1.5e-4 --warmup-steps 50000 --min-crop 0.2 --decoder-width 512"
    " --decoder-depth 8",
    "dinov2": f"--arch small --patch-size 16 {CROPS} --blur --layer-scale 1e-5 --prototypes 4096"
    " --head-width 2048",
}


def systems() -> Iterator[Point]:
    size = "all" if variable("SCALE") == "paper" else "16000"
    return plan.grid(size, "42 43 44", plan.methods(" ".join(PAPER_RECIPES)))


def cosine(results: Path, point: Point, tag: str = "", *flags: object) -> Job:
    n, seed, method = point
    recipe = f"{AT_SCALE} {PAPER_RECIPES.get(method, '')}" if variable("SCALE") == "paper" else ""
    run = folder(results.parent, f"{method}-cosine{tag}", n, seed)
    return pretrain(method, n, seed, run, "--schedule", "cosine", *recipe.split(), *flags)


def with_deficit(results: Path, point: Point, window: str, tag: str = "", *flags: object) -> Job:
    tag += f"-deficit{window.replace(':', '-')}"
    return cosine(results, point, tag, *flags, "--save-every", 0, "--deficit", window)


def both_domains(results: Path, file: Path, *flags: object) -> Iterator[Command]:
    """Probes on the pretraining data, and on each of OOD, a list like PATH."""
    yield probe(results, variable("DATA"), file, *flags)
    if not variable("OOD"):
        yield probe(results, variable("VTAB"), file, *flags, "--tasks", "eurosat")
    for other in filter(None, variable("OOD").split(":")):
        yield probe(results, plan.as_path(other), file, *flags)


def fisher(results: Path) -> Plan:
    """Figures 2, 4, 5, 7 and 9 to 11."""
    yield Figure("transfer", results / "transfer.png")
    yield Figure("checkpoints", results / "checkpoints.png", is_summary=True)
    protocol = ["--protocol", variable("PROTOCOL", "finetune")]
    by_step = any(word.startswith("--save-steps") for word in plan.words("FLAGS"))
    for point in systems():
        yield (job := cosine(results, point))
        yield plan.fisher(job.run, "--estimator", "log")
        yield plan.fisher(job.run)
        snapshots = job.run / ("step_*.pt" if by_step else "epoch_*.pt")
        yield from both_domains(results, snapshots, job.run / "final.pt", *protocol)


def deficits(results: Path) -> Plan:
    """Figures 3 and 8."""
    protocol = ["--protocol", variable("PROTOCOL", "finetune")]
    usual = " ".join(f"{start}:{length}" for start in (0, 450, 750) for length in (5, 30, 50))
    for point in systems():
        noisy = [with_deficit(results, point, w) for w in variable("DEFICITS", usual).split()]
        for job in (cosine(results, point), *noisy):
            yield job
            yield from both_domains(results, job.run / "final.pt", *protocol)


def final_and_selected(results: Path, job: Job, *flags: object) -> Plan:
    yield job
    yield plan.fisher(job.run)
    yield from both_domains(results, job.run / "final.pt", *flags)
    yield from both_domains(results, job.run / "selected.txt", *flags, "--if-selected")


def layers(results: Path) -> Plan:
    """Figure 6."""
    for job in (cosine(results, point) for point in systems()):
        yield from final_and_selected(results, job, "--protocol", "linear", "--layers")


def distillation(results: Path) -> Plan:
    """Tables 1 and 2."""
    for job in (cosine(results, point) for point in systems()):
        yield from final_and_selected(results, job, "--protocol", "finetune")
        for weight in (0.5, 0):  # 0 is our control, because distill also lowers the learning rate
            flags = ["--protocol", "distill", "--distill-weight", weight, "--if-selected"]
            yield from both_domains(results, job.run / "final.pt", *flags)


SMALL = "--arch micro --image-size 32 --batch-size 100 --lr 1e-3 --warmup-steps 100 --eval-every 0"
SMALL_HEADS = {
    "mae": "--decoder-width 64 --decoder-depth 1",
    "vicreg": "--projector-width 256 --view-size 16 --max-crop 0.7",
}


def periods(results: Path) -> Plan:
    """The first three claims, with a small ViT. A rate that stays at its peak is the control."""
    frozen = "--protocol linear-10k --standardize".split()
    seeds, sizes, methods = plan.seeds("42 43 44"), plan.sizes("1000"), plan.methods("mae vicreg")
    for seed, n, method, final_lr in product(seeds, sizes, methods, ("0", "1e-3")):
        point, tag = (n, seed, method), f"-to{final_lr}"
        flags = f"{SMALL} {SMALL_HEADS.get(method, '')} --final-lr {final_lr}".split()
        yield (job := cosine(results, point, tag, *flags, "--save-every", 10))
        yield plan.fisher(job.run, "--estimator", "log")
        yield plan.fisher(job.run, "--batches", 4)
        yield from both_domains(results, job.run / "final.pt", *frozen)
        if final_lr == "0":
            yield from both_domains(results, job.run / "epoch_*00.pt", *frozen)
        for window in variable("DEFICITS", "0:50 750:50").split():
            yield (job := with_deficit(results, point, window, tag, *flags))
            yield from both_domains(results, job.run / "final.pt", *frozen)


TARGETS = fisher, deficits, layers, distillation, periods
