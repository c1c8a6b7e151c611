"""Around fisher.py's estimators: which checkpoints they meet, the table, and the verdict."""

import argparse
import math
import re
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

from torch import nn
from torch.utils.checkpoint import checkpoint

import common
from small_data_ssl.plumbing import InputError, atomic, note, number, read_csv, write_csv
from small_data_ssl.scoring import closure
from small_data_ssl.scoring.scores import Row
from small_data_ssl.training import checkpoints

Parts = dict[str, float]  # a squared norm, split by the part of the network


def by_epoch(paths: list[Path]) -> dict[int, Path]:
    """The checkpoints to measure, in order. A folder stands for its snapshots."""
    if len(paths) == 1 and paths[0].is_dir():
        paths = [*sorted(paths[0].glob("epoch_*.pt")), *paths[0].glob("final.pt")]
        is_alone = False
    else:
        is_alone = len(paths) == 1
    found: dict[int, Path] = {}
    settings: dict[str, object] = {}
    free = {"epochs", *checkpoints.READING, *checkpoints.FREE_SETTINGS}  # within a run
    for path in paths:
        saved = checkpoints.load(path)
        own = saved["config"] | {"method": saved["method"]}
        settings = own | settings  # a run that an older release began gains flags on its way
        if any(own[name] != settings[name] for name in own.keys() - free):
            raise InputError(f"{path} and {paths[0]} come from different runs; give one run's")
        stage = saved.get("state", {}).get("stage", "done" if "final" in path.name else "main")
        if saved["config"]["schedule"] == "wsd" and stage != "main" and not is_alone:
            note(f"leaving out {path}: WSD's cooldown branches off this curve at an earlier epoch")
        else:
            found.setdefault(saved["epoch"], path)
    return dict(sorted(found.items()))


def recompute_blocks(model: nn.Module) -> None:
    """Trade time for memory. In fp32, a step that trained on a GPU may no longer fit it."""
    for block in model.modules():
        if isinstance(block, common.Block):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]


def part_of(name: str, encoder: str) -> str:
    """`embedding`, `block_1` and so on (a ResNet's stages), `norm`, or `heads`."""
    if not name.startswith(encoder):
        return "heads"
    if found := re.match(r"blocks\.(\d+)|layer(\d)", name := name.removeprefix(encoder)):
        return f"block_{int(found[1]) + 1 if found[1] else found[2]}"
    return "norm" if name.startswith("norm.") else "embedding"


def summarize(samples: list[Parts]) -> Row:
    totals = [sum(parts.values()) for parts in samples]
    if not math.isfinite(trace := fmean(totals)):
        raise FloatingPointError("the gradient is not finite")
    row = {"trace": trace, "stderr": stdev(totals) / len(totals) ** 0.5}
    for part in samples[0]:
        row[f"share_{part}"] = fmean(parts[part] for parts in samples) / (trace or 1)
    return {name: float(f"{value:.6g}") for name, value in row.items()}


def from_log(path: Path) -> list[Row]:
    """Without any cooldown, whose epochs repeat earlier ones."""
    log = read_csv(path, ("epoch", "phase", "grad_norm"), "a run's log with gradient norms")
    log = [row for row in log if row["grad_norm"] not in ("", "nan") and "cool" not in row["phase"]]
    points = [[number(row[c], f"{path}, {c}") for c in ("epoch", "grad_norm")] for row in log]
    return [{"epoch": int(epoch), "trace": float(f"{norm**2:.6g}")} for epoch, norm in points]


def destination(folder: Path, epochs: set[int], args: argparse.Namespace) -> Path:
    name = "fisher" if args.estimator == "batch" else f"fisher_{args.estimator}"
    if (out := args.out or folder / f"{name}.csv").exists():
        earlier = read_csv(out, ("epoch", "trace"), "a Fisher table, so choose another --out")
        is_spot_check = not (args.out or args.paths[0].is_dir() or args.estimator == "log")
        if is_spot_check and {row["epoch"] for row in earlier} - set(map(str, epochs)):
            return folder / f"{name}_listed.csv"  # and the whole curve stays
    return out


def record_choice(folder: Path, selected: Path | None) -> None:
    if selected:
        with atomic(folder / checkpoints.SELECTED) as file:
            file.write_text(selected.name, encoding="utf-8")
    elif (folder / checkpoints.SELECTED).exists():
        (folder / checkpoints.SELECTED).unlink()
        print("the earlier selection is withdrawn")


def verdict(shape: closure.Shape, readings: int, rule: closure.Rule) -> str:
    where = f"epoch {shape.level}, by our tolerance of {rule.tolerance}"
    if shape.peak is not None and shape.level is not None:
        return f"peak: epoch {shape.peak}\nclosure: {where}"
    if shape.peak is not None:
        return f"peak: epoch {shape.peak}\nthe critical period has not closed"
    if shape.only_falls and shape.level is not None:
        return f"the trace only falls, so it has no peak and no closure\nit levels off at {where}"
    if shape.only_falls:
        return "the trace only falls, so it has no peak, and it has not levelled off"
    if readings < 3:
        return "too few readings to find a peak"
    return "the trace neither rises nor falls by more than its noise"


def conclude(rows: list[Row], paths: dict[int, Path], out: Path, args: argparse.Namespace) -> None:
    """Mark the peak and the closure, write the table, and select a checkpoint."""
    rule = closure.Rule(args.tolerance, args.drop, args.patience)
    shape = closure.describe([r["epoch"] for r in rows], [r["trace"] for r in rows], rule)
    for row in rows:
        is_level, has_hump = row["epoch"] == shape.level, shape.peak is not None
        row |= {"peak": int(row["epoch"] == shape.peak), "closure": int(is_level and has_hump)}
        row |= {"levels_off": int(is_level)}
    write_csv(out, rows, ("epoch", "trace", "stderr"))
    print(f"written to {out}")
    print(verdict(shape, sum(row["epoch"] > 0 for row in rows), rule))
    selected = None
    if shape.level is not None:
        selected = next((path for epoch, path in paths.items() if epoch >= shape.level), None)
        print(f"use: {selected or 'no checkpoint was saved at or after that epoch'}")
    has_the_say = args.estimator == "batch" or not (args.paths[0] / "fisher.csv").exists()
    if args.paths[0].is_dir() and not args.out and has_the_say:
        record_choice(args.paths[0], selected)
