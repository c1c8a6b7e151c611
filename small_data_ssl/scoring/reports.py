"""What probe.py puts out: a line and a row for each score, or every image's feature."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from small_data_ssl.images import sources
from small_data_ssl.plumbing import atomic, note
from small_data_ssl.scoring import scores
from small_data_ssl.scoring.scores import Row

TRAINS_ENCODER = {"finetune", "distill"}


def full_name(name: str, changes: dict[str, float], args: argparse.Namespace) -> str:
    """A changed recipe is another metric, so it gets another name."""
    parts = [name] + [f"{key}={value}" for key, value in changes.items() if name != "knn"]
    if args.standardize:
        parts.append("standardized")
    if args.no_augment and name in TRAINS_ENCODER:
        parts.append("no-augment")
    if name == "distill" and args.distill_weight != 0.5:
        parts.append(f"weight={args.distill_weight}")
    return "+".join(parts)


def report(row: Row, path: Path) -> None:
    what = f"{row['protocol']} ({row['pool']})" + (f" layer {row['layer']}" if row["layer"] else "")
    accuracy = f"best {row['best']:5.2f}  last {row['last']:5.2f}"
    print(f"{row['checkpoint']}  {row['task']:<16} {what}  {accuracy}", flush=True)
    scores.add(row, path)


def export(candidate: Any, args: argparse.Namespace) -> None:
    """Every image's feature, with its name, split and label, as a file that numpy.load reads."""
    candidate.encoder.to(args.device)
    candidate.use_pool(None)
    columns: dict[str, list[np.ndarray]] = {}
    for task, split, images in sources.for_export(
        args.data, candidate.encoder.image_size, args.cache
    ):
        features = candidate.features(images, f"{task}/{split}").squeeze(1).numpy()
        arrays = {"features": features, "names": images.names.astype(str)}
        arrays |= {"labels": images.labels.numpy()}
        arrays |= {"splits": np.full(len(images), split), "tasks": np.full(len(images), task)}
        for name, array in arrays.items():
            columns.setdefault(name, []).append(array)
    joined: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    with atomic(args.export) as partial, open(partial, "wb") as file:
        np.savez(file, **joined)
    note(f"features of {len(joined['names'])} images written to {args.export}")
