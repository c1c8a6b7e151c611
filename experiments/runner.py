"""Runs an experiment's jobs, several at a time, or prints them.

A job that ends leaves a mark, named for its commands, its code and its images' files.
That is how a second call knows to skip it.
"""

import glob
import os
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from experiments import forecast
from experiments.plan import Command, Figure, Job, tool
from small_data_ssl.checksum import ROOT, code_of
from small_data_ssl.cli import InputError, note, on_signals
from small_data_ssl.disk import digest
from small_data_ssl.own.files import TABLES, all_files, files_of

READS = "--data", "--monitor", "--init"
code = cache(code_of)  # as the script was when the plan was made


@cache
def stamp(source: str) -> str:
    """Changes when the files of a set of images do."""
    root = Path(source)
    paths = [root / name for name in all_files(root)] if root.is_dir() else [root]
    if root.is_file() and root.suffix.lower() in TABLES:
        paths += [root.parent / name for name in files_of(root)]
    return digest([(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()])


def mark(job: Job, results: Path) -> Path:
    """It holds no path of Python or of the checkout, so that those may move."""
    free = sys.executable, "--restart", "--resume"  # so that these reach no finished job
    words = [word for command in job.commands for word in command if word not in free]
    images = [stamp(word) for flag, word in pairwise(words) if flag in READS]
    codes = [code(stage.script) for stage in (*job.earlier, job)]
    name = digest([word.removeprefix(str(ROOT)) for word in words], codes, images)
    tables = sorted({Path(output).stem for output in outputs(job) if output.endswith(".csv")})
    return results / "jobs" / ".".join([job.run.name, name, *tables, "done"])


def outputs(job: Job) -> list[str]:
    flags = [dict(pairwise(command)) for command in job.commands]
    return [*filter(None, (given.get("--export") or given.get("--out") for given in flags))]


def unfinished(jobs: list[Job], results: Path) -> list[Job]:
    """A mark counts only while what its job wrote exists, so deleting the table scores again."""
    left = []
    for job in jobs:
        missing = [Path(output) for output in outputs(job) if not os.path.exists(output)]
        if missing or not mark(job, results).exists():
            left.append(job)
            trained = {trained_mark(job, results, i) for i in range(len(job.earlier) + 1)}
            stale = {*results.glob(f"jobs/{glob.escape(job.run.name)}.*")}
            for table in (path.stem for path in missing if path.suffix == ".csv"):
                stale |= {*results.glob(f"jobs/*.{table}.*done")}  # of other sizes and seeds too
            for path in stale - trained:
                if path.suffix in (".done", ".trained"):
                    path.unlink()
    return left


def commands(job: Job, results: Path) -> list[Command]:
    """FLAGS go to every run. But a new one has nothing to resume, and none restarts twice."""
    found = list(job.commands)
    for i, stage in enumerate([*job.earlier, job]):
        unwanted = [] if (stage.run / "last.pt").exists() else ["--resume"]
        unwanted += ["--restart"] if trained_mark(job, results, i).exists() else []
        found[i] = [word for word in found[i] if word not in unwanted]
    return found


def trained_mark(job: Job, results: Path, stage: int) -> Path:
    return mark(job, results).with_suffix(f".{stage}.trained")


def quoted(word: str) -> str:
    """For bash, and on one line."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def as_line(job: Job, results: Path) -> str:
    """For GNU parallel or Slurm."""
    steps = [["cd", os.getcwd()], *commands(job, results), ["touch", str(mark(job, results))]]
    lines = [" ".join(map(quoted, step)) for step in steps]
    if not job.script.resolve().is_relative_to(ROOT):  # so that your script finds common.py
        lines[1] = f"PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{quoted(str(ROOT))} {lines[1]}"
    return " && ".join(lines)


class Runner:
    """Takes the jobs in order. A failure stops no other job; a signal does."""

    def __init__(self, jobs: list[Job], figures: list[Figure], results: Path, workers: int) -> None:
        self.jobs, self.figures, self.results, self.workers = jobs, figures, results, workers
        self.left = unfinished(jobs, results)
        self.new = [job for job in self.left if not (job.run / "last.pt").exists()]
        self.timed: list[tuple[Job, float]] = []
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
        began = time.monotonic()
        if self.workers == 1:
            succeeded = self.carry_out(job)
        else:
            with open(log := self.results / "jobs" / f"{job.run.name}.log", "wb") as file:
                succeeded = self.carry_out(job, stdout=file, stderr=file)
            if not succeeded and not self.stopped.is_set():
                note(log.read_text("utf-8", "replace").strip().rpartition("\n")[2])
        self.left.remove(job)
        if succeeded:
            mark(job, self.results).touch()
            self.draw(self.figures[0], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            if job in self.new:  # one that resumed did only a part of its work
                self.timed.append((job, time.monotonic() - began))
            if self.timed and (rest := self.left[:]):
                note(f"the rest will take {forecast.for_the_rest(self.timed, rest, self.workers)}")

    def carry_out(self, job: Job, **streams: Any) -> bool:
        for i, command in enumerate(commands(job, self.results)):
            if not self.call(command, **streams):
                return False
            if i <= len(job.earlier):
                trained_mark(job, self.results, i).touch()
        return True

    def time_first_steps(self) -> None:
        while not (self.stopped.wait(2) or self.timed) and (rest := self.left[:]):
            if seconds := forecast.training_seconds(rest[0].run):
                wait = forecast.for_the_rest([(rest[0], seconds)], rest, self.workers)
                return note(f"at the speed of the first steps, pretraining will take {wait}")

    def draw(self, figure: Figure, **streams: Any) -> bool:
        # The table keeps the scores of earlier calls, so the figure keeps their runs too.
        folders = sorted(path.parent for path in self.jobs[0].run.parent.glob("*/run.json"))
        earlier = (
            f for f in folders if any(self.results.glob(f"jobs/{glob.escape(f.name)}.*.done"))
        )
        runs = [job.run for job in self.jobs if (job.run / "run.json").exists()]
        inputs = figure.inputs or [*self.results.glob("probe.csv"), *runs, *earlier]
        flags = shlex.split(figure.flags)
        command = tool("plot.py", figure.name, *inputs, "--out", figure.out, *flags)
        with self.drawing:
            return self.call(command, **streams)

    def run(self) -> None:
        if self.workers > 1:
            note(f"The progress of each run is in {self.results / 'jobs'}")
        on_signals(self.stop)
        threading.Thread(target=self.time_first_steps, daemon=True).start()
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(self.work, self.left[:]))
        if self.stopped.is_set():
            raise KeyboardInterrupt
        if failed := [job for job in self.jobs if not mark(job, self.results).exists()]:
            for job in failed:
                note(f"failed: {job.run.name}")
            advice = "set OUT to another, or put the flag it names in FLAGS"
            raise InputError(f"the same command tries those again. For a refused folder, {advice}")
        printed = [f for f in self.figures if f.is_summary]
        printed = printed or [f for f in self.figures if not f.inputs]
        with open(self.results / "table.txt", "wb") as table:
            drawn = [  # the main one comes last
                self.draw(figure, stdout=table if figure in printed else subprocess.DEVNULL)
                for figure in reversed(self.figures)
            ]
        sys.stdout.buffer.write(Path(table.name).read_bytes())
        if not all(drawn):
            raise InputError("not every figure was drawn")
