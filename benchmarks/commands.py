"""Time whole commands as users call them, beside the same commands of another checkout.

    git worktree add ../before d043f12
    python -m benchmarks.commands ../before --images my_photos

Each checkout has a cache of its own, into which the archives in --cache are linked. The two take
turns, and a command's time is the lower of its repeats. Run it on a quiet machine.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from small_data_ssl.checksum import ROOT
from small_data_ssl.cli import CACHE, InputError, flag, launch, note, parse, positional
from small_data_ssl.tables import Row, write_csv

TRAIN = "barlow.py --recipe small --n 4000 --steps 1 --save-every 1 --restart --out run"
PROBE = "probe.py run/final.pt --data cifar10 --protocol"
FROM_PYTHON = "import common, torch; common.load_encoder('run/final.pt')(torch.rand(1, 3, 32, 32))"
COMMANDS = {  # in an order in which each finds what it needs
    "import torch": "-c 'import torch'",
    "help": "barlow.py --help",
    "decode Tiny-ImageNet": "prepare.py tiny-imagenet --image-size 64",
    "decode it at 32 pixels": "prepare.py tiny-imagenet --image-size 32",
    "decode CIFAR-10": "prepare.py cifar10 --image-size 64",
    "decode that at 32 pixels": "prepare.py cifar10 --image-size 32",
    "one step": f"{TRAIN} --eval-every 0",
    "probe pixels": "probe.py pixels --data cifar10 --protocol cifar10-barlow",
    "probe linear-10k": f"{PROBE} linear-10k",
    "probe cifar10-ijepa": f"{PROBE} cifar10-ijepa",
    "probe knn": f"{PROBE} knn --max-images 5000",
    "probe finetune": f"{PROBE} finetune --max-images 500 --epochs 2",
    "probe with few labels": "probe.py run/final.pt --data shapes --shots 10",
    "probe beside a busy core": f"{PROBE} linear-10k",
    "the same on one thread": f"{PROBE} linear-10k",
    "fisher": "fisher.py run --batches 4",
    "plot": f"plot.py curves {shlex.quote(str(ROOT / 'results/laptop/probe.csv'))}",
    "list a target's jobs": "-m experiments jobs laptop",
    "load an encoder in Python": f"-c {shlex.quote(FROM_PYTHON)}",
}
BUSY = "probe beside a busy core", "the same on one thread"


@dataclass
class Config:
    other: Path = positional("the checkout to compare with")
    only: tuple[str, ...] = flag((), "time only the commands whose names contain one of these")
    images: Path | None = flag(None, "a folder of images, on which to time prepare.py too")
    cache: Path = flag(Path(CACHE), "the folder with the archives of Tiny-ImageNet and CIFAR-10")
    repeats: int = flag(2, "how often each command runs; decoding runs once", least=1)
    out: Path = flag(Path("runs/commands.csv"), "where the table goes")


def seconds(name: str, command: str, checkout: Path, folder: Path) -> float:
    first, *words = shlex.split(command)
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    environment |= {"OMP_NUM_THREADS": "1"} if name == BUSY[1] else {}
    line = [sys.executable, first if first.startswith("-") else str(checkout / first), *words]
    with ExitStack() as stack:
        if name in BUSY:
            rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: 0"]))
            stack.callback(rival.kill)
        began = time.monotonic()
        done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"{command} failed in {checkout}: {done.stderr.strip()[-300:]}")
        return time.monotonic() - began


def main(argv: list[str] | None = None) -> None:
    cfg, rows = parse(Config, argv, __doc__), list[Row]()
    commands = {n: c for n, c in COMMANDS.items() if any(x in n for x in cfg.only or [""])}
    if cfg.images:
        read = f"prepare.py {shlex.quote(str(cfg.images.resolve()))}"
        commands |= {"decode a folder": read, "check that folder again": read}
    with tempfile.TemporaryDirectory() as work:
        places = [(cfg.other.resolve(), Path(work, "before")), (ROOT, Path(work, "now"))]
        for _, folder in places:
            (folder / "data").mkdir(parents=True)
            for archive in (*cfg.cache.glob("*.zip"), *cfg.cache.glob("*.tar.gz")):
                (folder / "data" / archive.name).symlink_to(archive.resolve())
        for name, command in commands.items():
            repeats = range(1 if name.startswith("decode") or name in BUSY else cfg.repeats)
            times = [[seconds(name, command, *place) for place in places] for _ in repeats]
            before, now = (round(min(column), 2) for column in zip(*times, strict=True))
            note(f"{name}: {before} s before, {now} s now")
            rows.append({"command": name, "seconds_before": before, "seconds": now})
            rows[-1]["times_as_fast"] = round(before / now, 2)
            write_csv(cfg.out, rows)
    note(f"written to {cfg.out}")


if __name__ == "__main__":
    launch(main)
