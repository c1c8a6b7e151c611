"""What an experiment yields, and the variables that change it. docs/experiments.md lists those."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from small_data_ssl import scripts
from small_data_ssl.cli import InputError

Command = list[str]

ALL_SIZES = "1000 2000 4000 8000 16000 32000 64000 100000"
SIX = "barlow moco dino mae ijepa frugal"
PATHS = {"DATA": "tiny-imagenet", "CIFAR": "cifar10", "VTAB": "vtab", "OUT": "runs"}


class Job(NamedTuple):
    """A pretraining run's folder and script, and the commands that make it and then use it."""

    run: Path
    script: Path
    commands: list[Command]
    earlier: tuple[Any, ...] = ()  # the jobs of any runs that its first commands train


class Figure(NamedTuple):
    """Drawn when the jobs have finished. The first one is also redrawn after each."""

    name: str
    out: Path
    flags: str = ""
    inputs: tuple[Path, ...] = ()  # by default, the table and the runs so far
    is_summary: bool = False  # the target prints this figure's table, and no other


# A command belongs to the job before it, and a string is a remark for the end.
Plan = Iterator[Job | Command | Figure | str]


def as_path(text: str) -> str:
    """So that no program takes it for a flag, or ~ for a folder's name."""
    return os.path.abspath(text) if str(Path(text)).startswith("-") else os.path.expanduser(text)


def variable(name: str, usual: object = "") -> str:
    if name in PATHS:
        return as_path(os.getenv(name) or PATHS[name])
    return os.getenv(name) or str(usual)


def words(name: str, usual: str = "") -> list[str]:
    """A variable's words, with quotes as in a shell."""
    try:
        return shlex.split(variable(name, usual))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from error


def count(name: str, usual: int) -> int:
    if not re.fullmatch("[1-9][0-9]*", given := variable(name, usual)):
        raise InputError(f"{name} is a number from 1, not '{given}'")
    return int(given)


def sizes(usual: str) -> list[str]:
    for size in (given := variable("SIZES", usual).split()):
        if not re.fullmatch("all|[1-9][0-9]*", size):
            raise InputError(f"a size is a number or the word all, not '{size}'")
    return given


def seeds(usual: str) -> list[str]:
    return variable("SEEDS", usual).split()


def methods(usual: str) -> list[str]:
    return variable("METHODS", usual).split()


def grid(usual_sizes: str, usual_seeds: str, *others: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Each size with each seed, and with each of any others. Small runs go first."""
    return product(sizes(usual_sizes), seeds(usual_seeds), *others)


def equal_updates(usual: int, evaluations: int) -> list[object]:
    """The same budget at every size, and as many evaluations. Epochs in FLAGS overrule them."""
    typed, steps = {word.partition("=")[0] for word in words("FLAGS")}, count("STEPS", usual)
    if "--epochs" in typed:
        return []
    monitor = [] if "--eval-every" in typed else ["--eval-steps", max(1, steps // evaluations)]
    return ["--steps", steps, *monitor]


def pretrain(method: str, n: object, seed: str, run: Path, *flags: object, data: str = "") -> Job:
    if not (script := scripts.find(method)):
        raise InputError(f"there is no script {method}.py")
    size = [] if n == "all" else ["--n", n]
    arguments = [script, "--data", data or variable("DATA"), "--seed", seed, *size, *flags]
    launcher = words("LAUNCH") or [sys.executable]
    command = [*launcher, *map(str, arguments), *words("FLAGS"), "--out", str(run)]
    return Job(run, script, [command])


def after(first: Job, second: Job) -> Job:
    """One job that trains two runs in turn, such as a teacher and its student."""
    return second._replace(commands=first.commands + second.commands, earlier=(first,))


def folder(parent: Path, name: str, n: object, seed: str) -> Path:
    return parent / f"{Path(name).name}_n{n}_seed{seed}"


def tool(script: str, *arguments: object) -> Command:
    return [sys.executable, str(scripts.ROOT / script), *map(str, arguments)]


def probe(results: Path, data: str, *arguments: object, table: str = "probe.csv") -> Command:
    where = ["--data", data, "--out", results / table]
    return tool("probe.py", *arguments, *where, *words("PROBE_FLAGS"))


def fisher(run: Path, *flags: object) -> Command:
    return tool("fisher.py", run, *flags, *words("FISHER_FLAGS"))
