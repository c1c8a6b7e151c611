"""Runs an experiment's jobs, several at a time, or prints them.

A job that ends leaves a mark, named for its commands, its script's code and its images' files.
That is how a second call knows to skip it.
"""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from experiments.plan import Command, Figure, Job, tool
from small_data_ssl.cli import InputError, note, on_signals
from small_data_ssl.disk import digest
from small_data_ssl.images.files import all_files
from small_data_ssl.scripts import ROOT, code_of

READS = "--data", "--monitor", "--init"
code = cache(code_of)  # as the script was when the plan was made


@cache
def stamp(source: str) -> str:
    """Changes when the files of a set of images do."""
    root = Path(source).parent if source.lower().endswith((".csv", ".tsv")) else Path(source)
    paths = [root / name for name in all_files(root)] if root.is_dir() else [root]
    return digest([(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()])


def mark(job: Job, results: Path) -> Path:
    """It holds no path of Python or of the checkout, so that those may move."""
    free = sys.executable, "--restart", "--resume"  # so that these reach no finished job
    words = [word for command in job.commands for word in command if word not in free]
    images = [stamp(word) for flag, word in pairwise(words) if flag in READS]
    name = digest([word.removeprefix(str(ROOT)) for word in words], code(job.script), images)
    return results / "jobs" / f"{job.run.name}.{name}.done"


def unfinished(jobs: list[Job], results: Path) -> list[Job]:
    """A mark counts only while what its job wrote exists, so deleting the table scores again."""
    left = []
    for job in jobs:
        flags = [dict(pairwise(command)) for command in job.commands]
        outputs = filter(None, (given.get("--export") or given.get("--out") for given in flags))
        missing = [output for output in outputs if not os.path.exists(output)]
        if missing or not mark(job, results).exists():
            left.append(job)
            is_everyones = any(output.endswith(".csv") for output in missing)
            for stale in results.glob(f"jobs/{'*' if is_everyones else job.run.name}.*.done"):
                stale.unlink()
    return left


def quoted(word: str) -> str:
    """For bash, and on one line."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def as_line(job: Job, results: Path) -> str:
    """For GNU parallel or Slurm."""
    commands = [["cd", os.getcwd()], *job.commands, ["touch", str(mark(job, results))]]
    return " && ".join(" ".join(map(quoted, command)) for command in commands)


class Runner:
    """Takes the jobs in order. A failure stops no other job; a signal does."""

    def __init__(self, jobs: list[Job], figures: list[Figure], results: Path, workers: int) -> None:
        self.jobs, self.figures, self.results, self.workers = jobs, figures, results, workers
        self.children: list[subprocess.Popen[bytes]] = []
        self.stopped, self.drawing = threading.Event(), threading.Lock()
        path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))
        self.environment = os.environ | {"PYTHONPATH": path}  # so that your script finds common.py
        if workers > 1:
            self.environment.setdefault("OMP_NUM_THREADS", "1")

    def stop(self, *_: object) -> None:
        self.stopped.set()
        for child in self.children:
            child.terminate()

    def call(self, command: Command, **streams: Any) -> bool:
        self.children.append(child := subprocess.Popen(command, env=self.environment, **streams))
        if self.stopped.is_set() or child.wait() == 130:
            self.stop()
        return child.wait() == 0

    def work(self, job: Job) -> None:
        if self.stopped.is_set():
            return
        note(f"[{self.jobs.index(job) + 1}/{len(self.jobs)}] {job.run.name}")
        if self.workers == 1:
            succeeded = all(map(self.call, job.commands))
        else:
            with open(log := self.results / "jobs" / f"{job.run.name}.log", "wb") as file:
                succeeded = all(self.call(c, stdout=file, stderr=file) for c in job.commands)
            if not succeeded and not self.stopped.is_set():
                note(log.read_text("utf-8", "replace").strip().rpartition("\n")[2])
        if succeeded:
            mark(job, self.results).touch()
            self.draw(self.figures[0], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def draw(self, figure: Figure, **streams: Any) -> bool:
        runs = [job.run for job in self.jobs if (job.run / "run.json").exists()]
        inputs = figure.inputs or [*self.results.glob("probe.csv"), *runs]
        command = tool("plot.py", figure.name, *inputs, "--out", figure.out, *figure.flags.split())
        with self.drawing:
            return self.call(command, **streams)

    def run(self) -> None:
        if self.workers > 1:
            note(f"The progress of each run is in {self.results / 'jobs'}")
        on_signals(self.stop)
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(self.work, unfinished(self.jobs, self.results)))
        if self.stopped.is_set():
            raise KeyboardInterrupt
        if failed := [job for job in self.jobs if not mark(job, self.results).exists()]:
            for job in failed:
                note(f"failed: {job.run.name}")
            advice = "set OUT to another, or put the flag it names in FLAGS"
            raise InputError(f"the same command tries those again. For a refused folder, {advice}")
        with open(self.results / "table.txt", "wb") as table:
            drawn = [  # the main one comes last
                self.draw(figure, stdout=subprocess.DEVNULL if figure.inputs else table)
                for figure in reversed(self.figures)
            ]
        sys.stdout.buffer.write(Path(table.name).read_bytes())
        if not all(drawn):
            raise InputError("not every figure was drawn")
