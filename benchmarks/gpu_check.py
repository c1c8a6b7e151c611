"""What only a GPU can show, in one results file: tests, speed, memory, and a whole Barlow run.

    bash run_all.sh gpu-check

Each part is tried even if an earlier one failed, and the file is rewritten after each.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import common
from barlow import Config, Model
from benchmarks import speed
from small_data_ssl import machine
from small_data_ssl.cli import InputError, Parser, launch, note
from small_data_ssl.disk import atomic
from small_data_ssl.tables import read_csv

ROOT = Path(__file__).resolve().parent.parent
Result = dict[str, Any]


def tests(args: argparse.Namespace) -> Result:
    """Compiled losses equal plain ones, for every script, --arch conv and --masks official."""
    command = [sys.executable, "-m", "pytest", "-q", "--all", "tests/test_device.py"]
    command += ["-k", args.tests if args.compiles else f"({args.tests}) and not compiled"]
    environment = os.environ | {"TEST_DEVICE": args.device}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return {"passed": done.returncode == 0, "output": done.stdout.splitlines()[-12:]}


def gradients(args: argparse.Namespace) -> Result:
    """Of one Barlow step, compiled and plain. At its real size it gets other kernels."""
    if not args.compiles:
        return {"passed": True, "skipped": "nothing compiles here"}
    cfg = common.parse(Config, args.flags)
    torch.manual_seed(0)
    model = Model(cfg).to(args.device)
    coarse = torch.rand(cfg.batch_size, 3, 8, 8, device=args.device)
    views = model.views(torch.nn.functional.interpolate(coarse, cfg.image_size, mode="bilinear"))
    plain, fast = (
        torch.autograd.grad(machine.compiled(model, mode)(*views), [*model.encoder.parameters()])
        for mode in ("off", "on")
    )
    floor = 1e-4 * max(x.norm() for x in plain)  # BatchNorm leaves some gradients only rounding
    error = max(
        float((a - b).norm() / (a.norm() + floor)) for a, b in zip(plain, fast, strict=True)
    )
    return {"passed": error < 0.02, "largest_relative_error": error}


def benchmark(args: argparse.Namespace) -> Result:
    """The goals: a step within 15% of its kernels' time, and four times the speed of `tuned`."""
    cases = (
        "barlow:ours barlow:thesis monitor:ours monitor:thesis" + " barlow:tuned" * args.compiles
    )
    rows = speed.measure(speed.parse([*cases.split(), "--device", args.device, *args.flags]))
    waiting, gain = rows[0].get("step_over_kernels", math.inf), rows[-1].get("ours_is_faster_by", 0)
    is_fast = waiting <= 1.15 and gain >= 4  # neither is within reach without a compiler
    return {"passed": is_fast if args.compiles else "error" not in rows[0], "rows": rows}


def methods(args: argparse.Namespace) -> Result:
    """Each one briefly and uncompiled. With 100,000 images and CUDA's own share, 8 GB must do."""
    cases = [f"{name}:ours-off" for name in ("barlow", "moco", "dino", "mae", "ijepa")]
    rows = speed.measure(speed.parse([*cases, "--steps=5", "--device", args.device, *args.flags]))
    return {"passed": all(row.get("peak_gb", 8) + 1.35 + 0.6 < 8 for row in rows), "rows": rows}


def barlow(args: argparse.Namespace) -> Result:
    """The authors' log peaks at a smoothed kNN of 10.0% and ends at a rank of 104."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--n=1000", "--data", args.data, "--device", args.device, "--save-every=0"]
        flags += ["--out", f"{folder}/run", *args.flags, *args.barlow_flags.split()]
        subprocess.run([sys.executable, ROOT / "barlow.py", *flags], check=True)
        log = read_csv(Path(folder, "run/log.csv"), (), "a log")
    read = [row for row in log[1:] if row["knn"] and row["phase"] != "cooldown"]
    knn, rank = [float(row["knn"]) for row in read], float(read[-1]["effective_rank"])
    peak = max(sum(knn[i : i + 3]) / len(knn[i : i + 3]) for i in range(max(1, len(knn) - 2)))
    passed = abs(peak - 10) <= 1 and abs(rank / 104 - 1) <= 0.25
    return {"passed": passed, "peak_knn": peak, "final_rank": rank, "knn": knn}


PARTS = tests, gradients, benchmark, methods, barlow


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add, parts = parser.add_argument, {f.__name__: f for f in PARTS}
    add("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    add("--data", default="tiny-imagenet", help="default: tiny-imagenet")
    add("--device", default="cuda", help="default: cuda")
    add("--tests", default="test", help="pytest's -k (default: all of them)")
    add("--flags", type=str.split, default="", help="--arch or --batch-size, for a trial")
    add("--barlow-flags", default="", help="more for barlow.py alone, likewise")
    add("--out", type=Path, default="runs/gpu-check.json", help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("gpu-check needs a CUDA GPU; 'run_all.sh benchmark' runs on any device")
    device = machine.pick_device(args.device)
    args.compiles = {*args.parts} <= {"methods", "barlow"} or machine.can_compile(device)
    results: dict[str, Any] = {"settings": {**vars(args), "parts": [*args.parts], "out": None}}
    for name in args.parts:
        began = time.monotonic()
        try:
            results[name] = parts[name](args)
        except subprocess.CalledProcessError as error:
            results[name] = {"passed": False, "error": f"exit status {error.returncode}"}
        results[name]["seconds"] = round(time.monotonic() - began)
        note(f"{name}: {'passed' if results[name]['passed'] else 'FAILED'}")
        with atomic(args.out) as partial:
            partial.write_text(json.dumps(results, indent=1) + "\n")
    note(f"written to {args.out}")
    if not all(results[name]["passed"] for name in args.parts):
        sys.exit(1)


if __name__ == "__main__":
    launch(main)
