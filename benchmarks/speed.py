"""Time our scripts beside their rivals, in one run on one device.

    bash run_all.sh benchmark

Each case, METHOD:STACK, has a fresh process, so that none inherits another's memory or settings.
`ours` is the script's own main at its defaults, augmentation included; `ours-off`, `ours-on` and
`ours-graphs` set its --compile. peers.py has the other stacks. `monitor` is a kNN evaluation and
`probe` a VTAB probe, each of 2,000 images. `small` is the script with --recipe small.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import common
import probe
from small_data_ssl import data, machine
from small_data_ssl.cli import InputError, Parser, bounded, launch, note
from small_data_ssl.keeper import Keeper
from small_data_ssl.tables import write_csv

Row = dict[str, Any]
PROFILED = 10  # steps
CASES = """barlow:ours barlow:thesis barlow:tuned moco:ours moco:lightly dino:ours dino:lightly
    mae:ours mae:lightly ijepa:ours ijepa:lightly frugal:ours monitor:ours monitor:thesis
    probe:ours barlow:small moco:small dino:small mae:small ijepa:small frugal:small""".split()


class Enough(Exception):
    """Leaves a loop that would go on."""


class Clock:
    """Call `tick` before each step. It waits for the device only at the ends of the timed ones."""

    def __init__(self, device: torch.device, warm_up: int, steps: int) -> None:
        self.device, self.warm_up, self.steps, self.count = device, warm_up, steps, 0
        self.times: list[float] = []
        self.profiler: Any = None

    def tick(self) -> None:
        end = self.warm_up + self.steps
        if self.count in (0, self.warm_up, end):
            self.times.append(now(self.device))
        if self.count == end and self.device.type == "cuda":  # a profiler slows a step down,
            self.profiler = profile(activities=[ProfilerActivity.CUDA])  # so it gets its own
            self.profiler.start()
        elif self.count >= end + PROFILED * bool(self.profiler):
            raise Enough
        self.count += 1

    def kernel_seconds(self) -> float | None:
        """How long a GPU works on one step. The rest of a step, it waits."""
        if not self.profiler:
            return None
        now(self.device)
        self.profiler.stop()
        return sum(x.self_device_time_total for x in self.profiler.key_averages()) / 1e6 / PROFILED


def now(device: torch.device) -> float:
    torch.zeros(1, device=device).item()
    return time.time()


def script_and_settings(method: str, stack: str, args: argparse.Namespace) -> tuple[Any, Any]:
    script = importlib.import_module("extras.frugal" if method == "frugal" else method)
    flags = ["--recipe", "small"] if stack.startswith("small") else ["--arch", args.arch]
    cfg = common.parse(script.Config, flags)
    cfg.batch_size = args.batch_size or cfg.batch_size
    return script, cfg


def train_ours(method: str, stack: str, clock: Clock, args: argparse.Namespace) -> None:
    (script, cfg), next_batch = script_and_settings(method, stack, args), common.Run.batch

    def timed(run: common.Run) -> Tensor:
        clock.tick()
        return next_batch(run)

    # No saving: a run gives it 2% of its time, but one save could fill so short a measurement.
    timing = mock.patch.object(common.Run, "batch", timed)
    no_saving = mock.patch.object(Keeper, "save_progress")
    with tempfile.TemporaryDirectory() as out, timing, no_saving:
        cfg.data, cfg.device, cfg.out = "shapes", args.device, f"{out}/run"
        cfg.compile, cfg.precision = stack.partition("-")[2] or "auto", args.precision
        cfg.eval_every = cfg.save_every = 0
        script.main(cfg)


def evaluations(
    job: str, stack: str, device: torch.device, arch: str, precision: str = "auto"
) -> Iterator[None]:
    """Yields before each of an endless series of kNN evaluations or probes."""
    images = data.one_task("shapes", common.Config().reading)["train"]
    a, b = (images[torch.arange(i, i + 1000)].to(device) for i in (0, 1000))
    if stack == "thesis":
        from benchmarks import peers

        torch.backends.cuda.matmul.allow_tf32 = True
        encoder, precision = peers.thesis_vit(arch).to(device), "fp32"
        encoder.register_forward_hook(lambda _, __, output: output.last_hidden_state[:, 0])
    else:
        mode = machine.pick_compile(device, 4000, 1) if job == "monitor" else "off"
        encoder = machine.compiled(common.ViT(arch).to(device), mode)
        precision = machine.pick_precision(device, precision)
    while True:
        yield
        x, y = (common.features(encoder, half, precision) for half in (a, b))
        if job == "monitor":
            common.knn_accuracy(x, a.labels, y, b.labels)
            common.effective_rank(y)
        else:
            probe.linear_probe(x[None].cpu(), a.labels, y.cpu(), 10, probe.PROTOCOLS["vtab"])


def peak_gigabytes(device: torch.device) -> float | None:
    """Of a GPU's memory, or else of this process's, which leaves out a DataLoader's workers."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 1e9
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def run_case(args: argparse.Namespace) -> Row:
    job, stack = args.cases[0].split(":")
    is_ours, is_training = stack.startswith(("ours", "small")), job not in ("monitor", "probe")
    # pick_device also tunes the allocator, which is part of our stack and not of a rival's.
    device = machine.pick_device(args.device) if is_ours else torch.device(args.device)
    is_slow = device.type == "cpu" and not stack.startswith("small")
    # A process's memory grows for some steps, and its first use of each page is slow.
    warm_up, steps = (3, args.steps or 5) if is_slow else (10, args.steps or 100)
    clock = Clock(device, *((warm_up, steps) if is_training else (1, 1 + steps // 20)))
    with suppress(Enough):
        if not is_training:
            loop = evaluations(job, stack, device, args.arch, args.precision)
        elif is_ours:
            train_ours(job, stack, clock, args)
        else:
            from benchmarks import peers

            pixels = data.one_task("shapes", common.Config().reading)["train"].pixels
            model = peers.PEERS[job](args.arch)
            batch_size = script_and_settings(job, stack, args)[1].batch_size
            loop = peers.steps(model, pixels, batch_size, device, stack, args.precision)
        for _ in loop:
            clock.tick()
    first, warm, end = clock.times
    seconds = (end - warm) / clock.steps
    extra = max(0, warm - first - clock.warm_up * seconds)  # compiling, and first uses
    timing = {"seconds": seconds, "kernels": clock.kernel_seconds(), "first": first}
    return timing | {"compile": extra, "peak": peak_gigabytes(device)}


def arithmetic(job: str, args: argparse.Namespace, stack: str = "ours") -> int:
    """The operations in a step's matrix products, counted on tensors that have only shapes."""
    with mock.patch.object(torch, "autocast"), FlopCounterMode(display=False) as counter:
        if job in ("monitor", "probe"):
            common.ViT(args.arch).to("meta")(torch.empty(2000, 3, 64, 64, device="meta"))
        else:
            script, cfg = script_and_settings(job, stack, args)
            model, side = script.Model(cfg).to("meta"), cfg.image_size
            model(
                *model.views(torch.empty(cfg.batch_size, 3, side, side, device="meta"))
            ).backward()
    return counter.get_total_flops()


def matmul_rate(device: torch.device, precision: str = "auto") -> float:
    """Operations a second, at best, in one large product at the precision that we use."""
    side, times = 2048 if device.type == "cpu" else 8192, []
    x = torch.randn(side, side, device=device).to(
        machine.PRECISIONS[machine.pick_precision(device, precision)]
    )
    for _ in range(8):
        began = now(device)
        x @ x
        times.append(now(device) - began)
    return 2 * side**3 / min(times)


def measure(args: argparse.Namespace) -> list[Row]:
    device = machine.pick_device(args.device)
    data.one_task("shapes", common.Config().reading)  # so that no case pays for drawing it
    precision = machine.pick_precision(device, args.precision)
    rate, rows = matmul_rate(device, precision), []
    threads = f"CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
    hardware = f"{'MPS' if device.type == 'mps' else name}, {precision}"
    hardware += f", {rate / 1e12:.3g} TFLOP/s, torch {torch.__version__}"
    note(hardware)
    given = {"--arch": args.arch, "--steps": args.steps, "--batch-size": args.batch_size}
    given |= {"--device": device, "--precision": precision}
    flags = [f"{flag}={value}" for flag, value in given.items() if value]
    for case in args.cases:
        row: Row = {"case": case, "hardware": hardware}
        command, began = [sys.executable, "-m", "benchmarks.speed", "--child", case], time.time()
        child = subprocess.run([*command, *flags], capture_output=True, text=True)
        if child.returncode:  # a rival may need a compiler, or more memory than there is
            row["error"] = (child.stderr.strip().splitlines() or ["killed"])[-1]
        else:
            timing = json.loads(child.stdout.splitlines()[-1])
            job, stack = case.split(":")
            share = arithmetic(job, args, stack) / timing["seconds"] / rate
            row |= {"steps_per_second": float(f"{1 / timing['seconds']:.4g}")}
            row |= {"matmul_share": round(share, 3), "peak_gb": round(timing["peak"] or 0, 2) or ""}
            if timing["kernels"]:
                row["step_over_kernels"] = round(timing["seconds"] / timing["kernels"], 2)
            row |= {"start_seconds": round(timing["first"] - began, 1)}
            row |= {"compile_seconds": round(timing["compile"], 1)}
        rows.append(row)
        note(", ".join(f"{key} {value}" for key, value in row.items() if key != "hardware"))
    speeds = {row["case"]: row["steps_per_second"] for row in rows if "error" not in row}
    for row in rows:
        job, stack = row["case"].split(":")
        ours = speeds.get(f"{job}:small" if stack.startswith("small") else f"{job}:ours")
        if row["case"] in speeds and ours:
            row["ours_is_faster_by"] = round(ours / speeds[row["case"]], 2)
    return rows


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, help=f"default: {' '.join(CASES)}")
    add(
        "--steps", type=bounded(int, 1), help="timed ones (default: 100, or 5 of ViT-Tiny on a CPU)"
    )
    add("--arch", choices=("micro", "tiny", "small"), default="tiny", help="default: tiny")
    add("--batch-size", type=bounded(int, 2), help="default: each script's")
    add("--device", default="auto", help="auto (default), cpu, mps, cuda or cuda:N")
    add("--precision", choices=("auto", *machine.PRECISIONS), default="auto", help="default: auto")
    add("--out", type=Path, default="runs/benchmark.csv", help="default: %(default)s")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    methods = [c for c in CASES if re.fullmatch("(?!monitor|probe).*:(ours|small)", c)]
    known = [*CASES, *(f"{case}-{mode}" for case in methods for mode in ("off", "on", "graphs"))]
    if unknown := [case for case in args.cases if case not in known]:
        raise InputError(f"there is no case {unknown[0]}; --help lists them")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if args.child:
        print(json.dumps(run_case(args)))
        return
    write_csv(args.out, rows := measure(args), ("case", "steps_per_second", "ours_is_faster_by"))
    for row in rows:
        if "ours_is_faster_by" in row and not row["case"].endswith((":ours", ":small")):
            print(f"{row['case']}: ours is {row['ours_is_faster_by']} times as fast")
    note(f"written to {args.out}")


if __name__ == "__main__":
    launch(main)
