"""What probe.py puts out: a line and a row for each score, or every image's feature."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from small_data_ssl.images import sources
from small_data_ssl.images.store import Reading
from small_data_ssl.plumbing import atomic, note, printable
from small_data_ssl.scoring import scores
from small_data_ssl.scoring.scores import Row

TRAINS_ENCODER = {"finetune", "distill"}


def full_name(name: str, changes: dict[str, float], args: argparse.Namespace) -> str:
    """A changed recipe is another metric, so it gets another name."""
    parts = [name] + [f"{key}={value}" for key, value in changes.items() if name != "knn"]
    if args.standardize and name != "logistic":  # which always standardises
        parts.append("standardized")
    if args.no_augment and name in TRAINS_ENCODER:
        parts.append("no-augment")
    if name == "distill" and args.distill_weight != 0.5:
        parts.append(f"weight={args.distill_weight}")
    if name == "distill" and getattr(args, "distill_relative", False):
        parts.append("relative")
    for flag in ("max-images", "label-column", "bands"):
        if value := getattr(args, flag.replace("-", "_"), None):
            parts.append(f"{flag}={value}")
    return "+".join(parts)


def report(row: Row, path: Path) -> None:
    what = f"{row['protocol']} ({row['pool']})" + (f" layer {row['layer']}" if row["layer"] else "")
    accuracy = f"best {row['best']:5.2f}  last {row['last']:5.2f}"
    if row.get("spread"):
        accuracy = f"mean {row['last']:5.2f} +- {row['spread']}"
    if row.get("distillation_first"):
        for term in ("cross_entropy", "distillation"):
            accuracy += f"  {term} {row[f'{term}_first']} to {row[f'{term}_last']}"
    if row.get("recall"):
        recall = sorted(json.loads(row["recall"]).items(), key=lambda item: item[1])[:10]
        accuracy += f"  balanced {row['balanced']}\n  recall, lowest first: "
        accuracy += ", ".join(f"{name} {percent:.0f}" for name, percent in recall)
    print(printable(f"{row['checkpoint']}  {row['task']:<16} {what}  {accuracy}"), flush=True)
    scores.add(row | paths(row, path), path)


def paths(row: Row, table: Path) -> Row:
    """Where the checkpoint and the data are. Relative ones are so from the table's own folder."""
    found = {}
    for column, is_name in (
        ("checkpoint", not int(row["n"])),
        ("data", row.get("data") in sources.NAMED),
    ):
        if not is_name and (path := Path(row.get(column, "")).expanduser()).is_absolute():
            found[f"{column}_path"] = str(path)
        elif not is_name:
            is_near = path.resolve().anchor == table.resolve().anchor  # not on another drive
            found[f"{column}_path"] = (
                os.path.relpath(path, table.resolve().parent) if is_near else str(path.resolve())
            )
    return found


def export(candidate: Any, args: argparse.Namespace) -> None:
    """Every image's feature, with its name, split and label, as a file that numpy.load reads."""
    candidate.encoder.to(args.device)
    candidate.use_pool(None)
    columns: dict[str, list[np.ndarray]] = {}
    how, classes = Reading(getattr(args, "label_column", None), getattr(args, "bands", None)), []
    for task, split, images in sources.for_export(args.data, candidate.size, args.cache, how):
        classes.append(images.classes)
        features = candidate.features(images, f"{task}/{split}").squeeze(1).numpy()
        arrays = {"features": features, "names": images.names.astype(str)}
        arrays |= {"labels": images.labels.numpy()}
        arrays |= {"splits": np.full(len(images), split), "tasks": np.full(len(images), task)}
        for name, array in arrays.items():
            columns.setdefault(name, []).append(array)
    joined: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    with atomic(args.export) as partial, open(partial, "wb") as file:
        np.savez(file, classes=np.array(max(classes, key=len), dtype=str), **joined)
    note(f"features of {len(joined['names'])} images written to {args.export}")
