"""A run's files: the checkpoint format, the folder's name, and whether a folder is this run's.

docs/training.md describes the format. Whatever changes here, every earlier format must still load.
"""

import io
import json
import os
import re
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from small_data_ssl.plumbing import InputError, atomic, digest, flag_name, locked, note, write_csv
from small_data_ssl.training import former as recipes, parallel

FORMAT = 1
FREE_SETTINGS = {"out", "cache", "device", "precision", "compile", "save_every"}  # on resume
LOG_COLUMNS = ("step", "epoch", "phase", "lr", "loss", "knn", "effective_rank", "seconds")
BEST = {"knn": "best.pt", "monitor_knn": "best_monitor.pt"}  # log column -> its best checkpoint
SELECTED = "selected.txt"  # names the checkpoint that fisher.py chose
REPAIR = "to go on, copy stable.pt or best.pt to last.pt, if there is one, or choose another --out"
READING = ("data", "label_column", "bands")  # may change on resume, while the fingerprints stay
REREAD = (
    ". The release that began it read some folders wrongly: it trained on masks and test images, "
    "took splits for classes, ignored tables, and misread or skipped deep images"
)

Checkpoint = dict[str, Any]


def sole_writer(folder: Path) -> AbstractContextManager[None]:
    """One run at a time writes to a folder, and of that run only the first process."""
    return nullcontext() if parallel.RANK else locked(folder / "last.pt")


def save_log(log: list[dict[str, Any]], folder: Path) -> None:
    if not parallel.RANK:
        write_csv(folder / "log.csv", log, LOG_COLUMNS)


def save_settings(about: dict[str, Any], folder: Path) -> None:
    """run.json, so that a log can be read without a checkpoint."""
    if parallel.RANK:
        return
    config = {name: value for name, value in about["config"].items() if name not in FREE_SETTINGS}
    with atomic(folder / "run.json") as partial:
        partial.write_text(json.dumps(about | {"config": config}, indent=1) + "\n")


def save(checkpoint: Checkpoint, path: Path) -> None:
    if parallel.RANK:
        return
    buffer = io.BytesIO()  # given the file, torch.save reports a full disk as a position mismatch
    torch.save(on_cpu({"format": FORMAT, **checkpoint}), buffer)
    with atomic(path) as partial, open(partial, "wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())


def on_cpu(value: Any, copies: dict[tuple[Any, ...], torch.Tensor] | None = None) -> Any:
    """`encoder` and `model` share their tensors, and each is copied, and so stored, only once."""
    copies = {} if copies is None else copies
    if isinstance(value, dict):
        return {key: on_cpu(item, copies) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    if place not in copies:
        copies[place] = value.cpu()
    return copies[place]


def load(path: str | Path) -> Checkpoint:
    """Tensors and built-ins only: opening a stranger's file runs none of their code."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder; give a checkpoint, such as {Path(path, 'final.pt')}")
    with open(path, "rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises a dozen kinds, depending on the bytes it meets
            raise InputError(f"{path} is not a checkpoint, or is damaged") from error
    needed = {"format", "method", "config", "step", "epoch", "pool", "encoder"}
    if not isinstance(checkpoint, dict) or not needed <= checkpoint.keys():
        raise InputError(f"{path} is a torch file, but not a checkpoint of this project")
    if checkpoint["format"] != FORMAT:
        raise InputError(f"{path} has format {checkpoint['format']}; this version reads {FORMAT}")
    return {"flags": ""} | checkpoint


class NoneSelected(InputError):
    """A result as much as a mistake: a critical period need not close."""


def resolve(path: Path) -> Path:
    """RUN/selected.txt stands for the checkpoint that it names."""
    if path.name != SELECTED:
        return path
    if not path.exists():
        raise NoneSelected(
            f"fisher.py has selected no checkpoint in {path.parent}: it has not run there, or the "
            "critical period has not closed"
        )
    return path.parent / path.read_text(encoding="utf-8-sig").strip()


def binding_settings(cfg: Any) -> dict[str, Any]:
    """The settings that make one run differ from another. WSD's epochs only say when to stop."""
    free = FREE_SETTINGS | ({"epochs"} if cfg.schedule == "wsd" else set())
    return {name: value for name, value in asdict(cfg).items() if name not in free}


def changed_flags(cfg: Any) -> str:
    """Those that differ from the defaults, but for n, seed and deficit, which tables list apart."""
    flags, defaults = [], asdict(type(cfg)())
    for name, value in asdict(cfg).items():
        if name in {"n", "seed", "deficit", *FREE_SETTINGS} or value == defaults[name]:
            continue
        if isinstance(value, bool):
            flags.append(flag_name(name if value else f"no_{name}"))
        else:
            value = Path(value).resolve().name if name in ("data", "monitor") else value
            flags += [flag_name(name), *map(str, value if isinstance(value, tuple) else [value])]
    return " ".join(flags)


def default_folder(method: str, cfg: Any, defaults: dict[str, Any] | None = None) -> Path:
    """Such as runs/barlow_n4000_seed43_lr-0.001."""
    parts, defaults = [method, f"n{cfg.n}", f"seed{cfg.seed}"], defaults or asdict(type(cfg)())
    for name, value in binding_settings(cfg).items():
        if name not in ("n", "seed") and value != defaults[name]:
            value = Path(value).resolve().stem if name in ("data", "monitor") else value
            parts.append(
                re.sub(r"[^\w.-]+", "-", f"{flag_name(name)} {value}").replace("--", "-").strip("-")
            )
    name = "_".join(parts)
    return Path("runs", name if len(name) < 150 else f"{name[:130]}_{digest(name)}")


def as_begun(method: str, cfg: Any, typed: set[str]) -> tuple[Path, dict[str, Any]] | None:
    """If this command began a run under former defaults: its folder, and those defaults."""
    if not (meant := recipes.as_meant(method, cfg, typed)):
        return None
    defaults = asdict(type(cfg)()) | recipes.ADDED[method] | recipes.CHANGED[method]
    folder = Path(cfg.out or default_folder(method, replace(cfg, **meant), defaults))
    try:
        saved = load(folder / "last.pt")
    except (OSError, InputError):  # resume() says what is wrong, if this is the run's folder
        return None
    if saved["method"] != method or not recipes.is_former(method, saved["config"]):
        return None
    return folder, {name: x for name, x in meant.items() if saved["config"].get(name, x) == x}


def resume(
    folder: Path, method: str, cfg: Any, fingerprint: int, monitored: str = "", former: str = ""
) -> Checkpoint | None:
    """The checkpoint to go on from, or None for a new run. Another run's folder is refused."""
    if not (folder / "last.pt").exists():
        if any(folder.glob("*.pt")) or (folder / "log.csv").exists():
            raise InputError(f"{folder} holds results but no last.pt; {REPAIR}")
        return None
    try:
        saved = load(folder / "last.pt")
    except InputError as error:
        raise InputError(f"{error}; {REPAIR}") from error
    if "optimizer" not in saved:
        raise InputError(f"{folder / 'last.pt'} has no optimiser state; {REPAIR}")
    past_main = saved["state"]["stage"] != "main"
    if not past_main:  # a kill can leave a best checkpoint that is newer than last.pt
        bests = [load(folder / name) for name in BEST.values() if (folder / name).exists()]
        saved = max([saved, *bests], key=lambda checkpoint: checkpoint["step"])
    # A flag newer than the run was at its default, unless it came with a new recipe.
    before = asdict(type(cfg)()) | recipes.added(method, type(cfg)) | saved["config"]
    changed = [name for name, value in binding_settings(cfg).items() if value != before[name]]
    if cfg.epochs < before["epochs"] and (past_main or cfg.epochs < saved["epoch"]):
        changed.append("epochs")
    differences = [
        f"{flag_name(name)} {before[name]}, not {getattr(cfg, name)}"
        for name in dict.fromkeys(changed)
        if name not in READING
    ]
    if saved["method"] not in (method, former):
        differences = [f"{saved['method']}, not {method}"]
    elif not differences and saved["fingerprint"] != fingerprint:
        differences = [f"other images (--data {before['data']}) than {cfg.data} now holds"]
    elif not differences and monitored and saved.get("monitored", monitored) != monitored:
        differences = ["other validation images or labels, whose kNN cannot be compared with these"]
    if differences:
        is_reread = "monitored" not in saved and saved["fingerprint"] != fingerprint
        why = "; ".join(differences) + (REREAD if is_reread and "seed" not in changed else "")
        raise InputError(f"{folder} was made with {why}. Choose another --out")
    for leftover in folder.glob("*.pt.*.partial"):  # from a kill during a save
        leftover.unlink()
    if cfg.epochs > before["epochs"]:
        note(f"extending the run from {before['epochs']} to {cfg.epochs} epochs")
        if past_main:
            keep_results(folder, before["epochs"])
            return load(folder / "stable.pt")
    return saved


def require_final(folder: Path, cfg: Any) -> None:
    if not (folder / "final.pt").exists():
        how = "copy last.pt to final.pt"
        if cfg.schedule == "wsd":
            how = "copy stable.pt to last.pt, and repeat the command to cool down again"
        elif cfg.patience and (folder / "best.pt").exists():
            how = "copy best.pt to final.pt"
        raise InputError(f"the run has finished, but {folder / 'final.pt'} is missing; {how}")


def keep_results(folder: Path, epochs: int) -> None:
    """An extension replaces the results of the shorter run, so copy them aside."""
    for path in (folder / name for name in ("final.pt", "final_monitor.pt", "log.csv")):
        if path.exists():
            with atomic(path.with_stem(f"{path.stem}_{epochs}_epochs")) as copy:
                shutil.copyfile(path, copy)
