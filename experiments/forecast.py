"""How long the rest of a target will take, from the speed of its own first steps and runs."""

import json
import re
from itertools import pairwise
from pathlib import Path

from experiments.plan import Job
from small_data_ssl.cli import InputError
from small_data_ssl.tables import read_csv


def size_of(job: Job) -> int:
    """Beside the target's other jobs: its updates if those are set, and otherwise its images."""
    flags = dict(pairwise(job.commands[len(job.earlier)]))
    return int(re.sub(r"\D", "", flags.get("--steps") or flags.get("--n", "100000")) or 1)


def training_seconds(run: Path) -> float | None:
    """Of a whole run, by its log so far. The first rows include compiling, so they do not count."""
    try:
        config = json.loads((run / "run.json").read_bytes())["config"]
        rows = read_csv(run / "log.csv", ("step", "phase", "seconds"), "a log")
    except (OSError, ValueError, InputError):
        return None
    rows = [row for row in rows[1:] if "cooldown" not in row["phase"]]
    if len(rows) < 2 or (seconds := float(rows[-1]["seconds"]) - float(rows[0]["seconds"])) < 5:
        return None
    steps = config["steps"] or config["epochs"] * max(1, config["n"] // config["batch_size"])
    steps += max(config["min_cooldown_steps"], steps // 5) * (config["schedule"] == "wsd")
    return steps * seconds / (int(rows[-1]["step"]) - int(rows[0]["step"]))


def for_the_rest(timed: list[tuple[Job, float]], rest: list[Job], workers: int) -> str:
    """`timed` has some jobs, each with the seconds that it takes."""
    rate = sum(seconds for _, seconds in timed) / sum(size_of(job) for job, _ in timed)
    minutes = rate * sum(map(size_of, rest)) / min(workers, len(rest)) / 60
    if minutes < 1.5:
        return "about a minute"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:.1f} hours"
