"""python -m experiments [jobs] TARGET, or bash run_all.sh [jobs] TARGET

    curves     the data-efficiency curves of the five methods and our own; needs a GPU (default)
    laptop     the same curves with a small ViT, on a CPU
    record     our best recipe, a small convolutional network, beside the Barlow thesis' curve
    sprint     that thesis' own ViT, taught by the record's network on the same few images;
               sprint-long has a wider teacher and more updates
    demo       all five on generated shapes: offline, under ten minutes on two CPU cores
    own PATH   from your own images to an answer: which encoder, and would more images help
    course     the exercises and pictures of docs/course; METHODS picks a chapter

    Barlow thesis      curves lr overtraining selection
    I-JEPA thesis      bottleneck predictor small snapshots augmentation updates diagnostics
                       early-stopping
    critical periods   fisher deficits layers distillation, and periods: all of it, for a CPU

Run again, it skips what is finished and resumes the rest. With `jobs`, it prints the unfinished
jobs, one a line. METHODS, SIZES, SEEDS, DATA, FLAGS and more change it: see docs/experiments.md.
"""

import os
import sys
from itertools import pairwise
from pathlib import Path

from experiments import barlow_thesis, critical_periods, ijepa_thesis, ours, runner
from experiments.plan import Figure, Job, Plan, as_path, count, variable
from small_data_ssl.cli import InputError, launch, note
from small_data_ssl.disk import require_writable
from small_data_ssl.own.outputs import RESULTS

PAPERS = (*barlow_thesis.TARGETS, *ijepa_thesis.TARGETS, *critical_periods.TARGETS)
OURS = ours.laptop, ours.record, ours.sprint, ours.sprint_long, ours.demo, ours.course
TARGETS = {f.__name__.replace("_", "-"): f for f in (*PAPERS, *OURS)}
FOR_A_CPU = ("laptop", "record", "sprint", "sprint-long", "demo", "own", "course", "periods")


def make_plan(target: str, arguments: list[str], results: Path) -> Plan:
    if target == "own" and len(arguments) < 2:
        if not (path := arguments[0] if arguments else os.getenv("DATA")):
            raise InputError("own needs your images: bash run_all.sh own PATH")
        from experiments.own import own  # only now: it reads the images, which takes torch

        yield from own(results, as_path(path))
    elif arguments:
        raise InputError(f"give one target at a time, and flags in FLAGS, not '{arguments[-1]}'")
    else:
        if (experiment := TARGETS[target]) in PAPERS:  # each has one figure, of its own name
            yield Figure(target, results / f"{target}.png")
        yield from experiment(results)


def announce(target: str, jobs: list[Job]) -> None:
    """What is known before any work. The runner times the first steps, and then says more."""
    note(f"{target}: {len(jobs)} runs, into {jobs[0].run.parent}")
    if target in FOR_A_CPU:
        return
    runs = [dict(pairwise(job.commands[0])) for job in jobs]
    gigabytes = int(sum(0.5 if run.get("--save-every") == "0" else 2.2 for run in runs)) + 1
    note(f"They need {gigabytes} GB, Tiny-ImageNet 2 GB more, CIFAR-10 1 GB and VTAB-1k 15 GB.")
    if any("finetune" in command for command in jobs[0].commands):
        note("Each checkpoint is also fine-tuned for 100 epochs, which can take longer still.")
    if variable("FLAGS"):  # which may make a run any size
        return
    from small_data_ssl import machine  # only now: it takes torch

    if machine.pick_device().type == "cpu":
        epochs = [300 if job.run.name.startswith("ijepa") else 1000 for job in jobs]
        images = sum(int(run.get("--n", 100_000)) * e for run, e in zip(runs, epochs, strict=True))
        days = images // 50 // 86_400 + 1
        note(f"There is no GPU, and two CPU cores would need about {days} days to pretrain.")
        note("'bash run_all.sh laptop' draws smaller curves, and 'demo' takes ten minutes.")
        if days > 7 and not variable("ANYWAY"):
            raise InputError("not starting; ANYWAY=1 starts all the same")


def main(argv: list[str]) -> None:
    if argv[:1] in (["-h"], ["--help"], ["help"]):
        return print(__doc__)
    only_prints = argv[:1] == ["jobs"]
    target, *arguments = argv[only_prints:] or ["curves"]
    if target not in (*TARGETS, "own"):
        raise InputError(f"no target is called {target}; --help lists them")
    require_writable((results := Path(variable("OUT"), target)) / "jobs" / RESULTS)
    (results / RESULTS).touch()  # so that nothing in it is ever read as data
    plan, jobs = list(make_plan(target, arguments, results)), []
    for step in plan:
        if isinstance(step, Job):
            jobs.append(step)
        elif isinstance(step, list):
            jobs[-1].commands.append(step)
    if not jobs:
        raise InputError(f"METHODS, SIZES or SEEDS leaves {target} nothing to run")
    workers = count("WORKERS", 2 if target in FOR_A_CPU else 1)
    if only_prints:
        for job in runner.unfinished(jobs, results):
            print(runner.as_line(job, results))
        return
    announce(target, jobs)
    runner.Runner(jobs, [step for step in plan if isinstance(step, Figure)], results, workers).run()
    for remark in (step for step in plan if isinstance(step, str)):
        print(remark)


if __name__ == "__main__":
    launch(lambda: main(sys.argv[1:]))
