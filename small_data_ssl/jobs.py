"""Runs or prints the commands that run_all.sh lists. It needs no package, so it starts at once.

A job is a pretraining run and whatever is then done with it. When it ends it leaves a mark, named
for the checksum of its commands, which is how a second call knows to skip it.
"""

import glob
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).parent.parent
ADDED_FLAGS = {"probe.py": "PROBE_FLAGS", "fisher.py": "FISHER_FLAGS"}


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    say(f"error: {message}")
    sys.exit(2)


def quoted(*words: object) -> str:
    """As bash's `printf %q` writes them, since marks depend on it. RUN/epoch_* stays a pattern."""
    escaped = (re.sub(r"[][ !\"#$&'()*,;<>?\\^`{|}]", r"\\\g<0>", str(word)) for word in words)
    return " ".join(escaped).replace(r"/epoch_\*", "/epoch_*")


def tool(script: str, *words: str) -> str:
    """probe.py, fisher.py or plot.py, as a line of shell."""
    command = quoted(sys.executable, ROOT / script, *words)
    flags = os.getenv(ADDED_FLAGS.get(script, ""))
    return f"{command} {flags}" if flags else command


def pretraining(script: str, *words: str) -> str:
    """A method's script, as a line of shell. The words end with --out and the run's folder."""
    places = (Path(script), ROOT / script, ROOT / "extras" / script)  # the user's own comes first
    path = next((p for p in places if p.exists()), None) or fail(f"there is no script {script}")
    at = words.index("--n")
    if words[at + 1] == "all":
        words = words[:at] + words[at + 2 :]
    elif not re.fullmatch("[1-9][0-9]*", words[at + 1]):
        fail(f"a size is a number or the word all, not '{words[at + 1]}'")
    launcher = os.getenv("LAUNCH") or quoted(sys.executable)
    parts = launcher, quoted(path, *words[:-2]), os.getenv("FLAGS"), quoted(*words[-2:])
    return " ".join(part for part in parts if part)


@dataclass
class Job:
    run: Path
    commands: list[str]
    outputs: list[list[Path]]  # of each command
    marks: Path

    def mark(self, count: int | None = None, is_portable: bool = True) -> Path:
        """The first release's marks were not portable: they held the checkout's path."""
        line = " && ".join(self.commands[:count])
        if is_portable:
            line = line.replace(quoted(sys.executable), "python").replace(quoted(ROOT) + os.sep, "")
        checksum = subprocess.check_output(["cksum"], input=os.fsencode(line)).split()[0].decode()
        return self.marks / f"{self.run.name}.{checksum}.done"

    def unfinished(self) -> list[str]:
        """A finished job that has since gained commands at its end needs only those."""
        if any(self.marks.glob(f"{glob.escape(self.run.name)}.*.done")):
            for count in range(len(self.commands), 0, -1):
                if self.mark(count).exists() or self.mark(count, is_portable=False).exists():
                    return self.commands[count:]
        return self.commands

    def forget_if_deleted(self) -> None:
        """A mark counts only while the run's folder, and what its done commands wrote, exist."""
        done = len(self.commands) - len(self.unfinished())
        if not all(path.exists() for paths in self.outputs[:done] for path in paths):
            for mark in self.marks.glob(f"{glob.escape(self.run.name)}.*.done"):
                mark.unlink()

    def number(self, flag: str, usual: int) -> int:
        found = re.findall(rf"{flag}[ =]([0-9]+)", self.commands[0])
        return int(found[-1]) if found else usual

    def images_seen(self) -> int:
        epochs = self.number("--epochs", 300 if "ijepa.py" in self.commands[0] else 1000)
        return self.number("--n", 100_000) * epochs


def announce(target: str, jobs: list[Job], workers: int) -> None:
    """The cost, before any work. The rates are a slow CPU's, and the sizes are ViT-Tiny's."""
    out, images = jobs[0].run.parent, sum(job.images_seen() for job in jobs)
    if target in ("demo", "own", "course", "periods"):
        return say(f"{target}: {len(jobs)} runs, into {out}")
    if target == "laptop":
        hours = (images * 0.0023 + len(jobs) * 50) / 3600  # seconds for an image, and for a probe
        say(f"laptop: {len(jobs)} runs, {workers} at a time, into {out}.")
        return say(
            f"They need about {hours:.1f} core-hours, 1.5 GB of memory each and 2 GB of disk."
        )
    gigabytes = int(sum(0.5 if job.number("--save-every", 50) == 0 else 2.2 for job in jobs)) + 1
    say(f"{target}: {len(jobs)} runs, which at the default flags need {gigabytes} GB in {out}.")
    say("Tiny-ImageNet needs 2 GB more, CIFAR-10 1 GB and VTAB-1k 15 GB.")
    if "--protocol finetune" in " ".join(jobs[0].commands):
        say("Each checkpoint is also fine-tuned for 100 epochs, which can take longer still.")
    ask = "import torch; exit(not (torch.cuda.is_available() or torch.mps.is_available()))"
    if os.getenv("FLAGS") or subprocess.call([sys.executable, "-c", ask]) == 0:
        return  # FLAGS may make a run any size
    days = images // 50 // 86_400 + 1
    say(f"There is no GPU, and two CPU cores would need about {days} days to pretrain.")
    say("'bash run_all.sh laptop' draws smaller curves overnight, and 'demo' takes ten minutes.")
    if days > 7 and not os.getenv("ANYWAY"):
        fail("not starting; ANYWAY=1 starts all the same")


class Runner:
    """Takes the jobs in order, several at a time. A failure stops no other job; a signal does."""

    def __init__(self, jobs: list[Job], figures: list[str], results: Path, workers: int) -> None:
        self.jobs, self.figures, self.results, self.workers = jobs, figures, results, workers
        self.children: list[subprocess.Popen[bytes]] = []
        self.stopped, self.drawing = threading.Event(), threading.Lock()

    def stop(self, *_: object) -> None:
        self.stopped.set()
        for child in self.children:
            child.terminate()

    def call(self, command: str, **options: Any) -> bool:
        child = subprocess.Popen(["bash", "-c", command], **options)
        self.children.append(child)
        if self.stopped.is_set() or child.wait() == 130:
            self.stop()
        return child.wait() == 0

    def work(self, place: int, job: Job) -> None:
        if self.stopped.is_set() or not (commands := job.unfinished()):
            return
        say(f"[{place}/{len(self.jobs)}] {job.run.name}")
        if self.workers == 1:
            succeeded = all(self.call(command) for command in commands)
        else:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
            with open(job.marks / f"{job.run.name}.log", "w+", errors="replace") as log:
                succeeded = all(self.call(command, stdout=log, stderr=log) for command in commands)
                if not succeeded and not self.stopped.is_set():
                    log.seek(0)
                    say(log.read().strip().rpartition("\n")[2])
        if succeeded:
            job.mark().touch()
            self.draw(self.figures[:1], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def draw(self, figures: list[str], **options: Any) -> bool:
        """Each figure, from the table and the runs that there are so far."""
        inputs = [*self.results.glob("probe.csv")]
        inputs += [job.run for job in self.jobs if (job.run / "run.json").exists()]
        with self.drawing:
            drawn = [self.call(f"{plot} {quoted(*inputs)}", **options) for plot in figures]
        return all(drawn)

    def run(self) -> None:
        if self.workers > 1:
            say(f"The progress of each run is in {self.results / 'jobs'}")
        for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):
            if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
                signal.signal(getattr(signal, name), self.stop)
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(self.work, range(1, len(self.jobs) + 1), self.jobs))
        if self.stopped.is_set():
            say("interrupted; the same command goes on from here")
            sys.exit(130)
        with open(self.results / "table.txt", "wb") as table:
            is_drawn = self.draw(self.figures[::-1], stdout=table)  # the main one comes last
        sys.stdout.buffer.write(Path(table.name).read_bytes())
        failed = [job for job in self.jobs if job.unfinished()]
        for job in failed:
            say(f"failed: {job.run.name}")
        if failed or not is_drawn:
            fail("not everything finished; the same command tries those again")


def main(action: str, target: str, results: str, workers: str) -> None:
    """The plan comes on stdin: commands end with the byte 30, and 31 parts their words."""
    jobs: list[Job] = []
    figures, closing, remarks = [], [], []
    for record in os.fsdecode(sys.stdin.buffer.read()).split("\x1e")[:-1]:
        kind, *words = record.split("\x1f")
        outputs = [Path(path) for flag, path in pairwise(words) if flag in ("--out", "--export")]
        if kind == "job":
            jobs.append(
                Job(outputs[-1], [pretraining(*words[1:])], [outputs], Path(results, "jobs"))
            )
        elif kind == "and":
            jobs[-1].commands.append(tool(*words[1:]))
            jobs[-1].outputs.append([] if "--out" in os.getenv("PROBE_FLAGS", "") else outputs)
        elif kind == "figure":
            figures.append(tool(*words[1:]))
        elif kind == "after":
            closing.append(tool(*words[1:]))
        else:
            remarks += words
    if not jobs:
        fail(f"METHODS leaves {target} nothing to run")
    if not re.fullmatch("[1-9][0-9]*", workers):
        fail(f"WORKERS is a number from 1, not '{workers}'")
    jobs[0].marks.mkdir(parents=True, exist_ok=True)
    for job in jobs:  # all before any runs, since one job would make a shared table anew
        job.forget_if_deleted()
    if action == "run":
        announce(target, jobs, int(workers))
        Runner(jobs, figures, Path(results), int(workers)).run()
        if sum(subprocess.call(["bash", "-c", c], stdout=subprocess.DEVNULL) for c in closing):
            fail("not every picture was drawn; the same command tries again")
        for remark in remarks:
            print(remark)
        return
    here = os.getenv("PWD") or Path.cwd()
    for job in jobs:
        if commands := job.unfinished():
            print(" && ".join([quoted("cd", here), *commands, quoted("touch", job.mark())]))


if __name__ == "__main__":
    main(*sys.argv[1:])
