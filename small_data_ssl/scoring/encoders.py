"""The encoders that probe.py is given: checkpoints, their teachers, and stand-ins."""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from small_data_ssl.plumbing import InputError
from small_data_ssl.scoring.baselines import Colour, Pixels, Pretrained
from small_data_ssl.scoring.reports import TRAINS_ENCODER
from small_data_ssl.scoring.scores import Row
from small_data_ssl.training import checkpoints
from small_data_ssl.training.pretrained import TIMM


class Layers(nn.Module):
    """Images -> (B, L, D): the feature that the encoder would give if it ended at each layer."""

    def __init__(self, encoder: common.Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        encoder = self.encoder
        layers = [encoder.pooled(encoder.norm(x)) for x in encoder.layers(images)]
        # A ResNet's early stages are narrower. Features that are always 0 change no score.
        return torch.stack([F.pad(x, (0, encoder.width - x.shape[1])) for x in layers], dim=1)


def load(args: argparse.Namespace) -> list[tuple[str, Any, Row]]:
    """Each one's name, encoder and columns. All before any work, so that a typo costs nothing."""
    names = [
        str(checkpoints.resolve(Path(name))) if Path(name).name == checkpoints.SELECTED else name
        for name in args.checkpoints
    ]
    baselines = [name for name in names if name in ("pixels", "colour") or name.startswith(TIMM)]
    paths = {
        Path(name).resolve(): name for name in reversed(names) if name not in ("random", *baselines)
    }
    loaded: dict[str, tuple[Any, Row]] = {}
    for path in (name for name in names if name in paths.values()):
        saved = checkpoints.load(path)
        if args.pool == "cls" and "cls_token" not in saved["encoder"]:
            raise InputError(f"{path} has no CLS token; leave out --pool cls")
        config = saved["config"]
        about = {"method": saved["method"], "n": config["n"], "seed": config["seed"]}
        about |= {"epoch": saved["epoch"], "flags": saved["flags"]}
        loaded[path] = common.load_encoder(saved), about | {"deficit": config.get("deficit") or ""}
    like = next(iter(loaded.values()))[0] if loaded else common.ViT()  # a stand-in's usual shape
    about = {"method": "", "n": 0, "seed": 0, "epoch": 0, "flags": "", "deficit": ""}
    if "random" in names:
        loaded["random"] = untrained(like, args), about | {"method": "random", "seed": args.seed}
    for name in baselines:
        if args.layers or TRAINS_ENCODER & set(args.protocol):
            raise InputError(
                f"{name} is a frozen baseline, with no layers to score or to fine-tune"
            )
        size = args.image_size or like.image_size
        simple = {"pixels": Pixels, "colour": Colour}
        baseline = simple[name](size) if name in simple else Pretrained(name, size)
        loaded[name] = baseline, about | {"method": name}
    return [(name, *loaded[name]) for name in dict.fromkeys(names) if name in loaded]


def untrained(like: common.Encoder, args: argparse.Namespace) -> common.Encoder:
    cfg = common.Config(arch=args.arch or like.arch, image_size=args.image_size or like.image_size)
    cfg.patch_size = getattr(like, "patch_size", None) if cfg.arch == like.arch else None
    torch.manual_seed(args.seed)
    has_cls = like.cls_token is not None or args.pool == "cls"
    return common.encoder(cfg, pool=like.pool, cls_token=has_cls)


def add_teacher(student: Any, path: Path | None) -> None:
    if not path and student.name == "random":
        raise InputError("random belongs to no run, so --protocol distill needs a --teacher")
    path = checkpoints.resolve(path or Path(student.name).with_name(checkpoints.SELECTED))
    student.teacher, student.teacher_path = common.load_encoder(checkpoints.load(path)), str(path)
    ours, theirs = ([p.shape for p in e.parameters()] for e in (student.encoder, student.teacher))
    if ours != theirs:
        raise InputError(f"the teacher {path} is not of the same architecture as {student.name}")
