"""From a checkpoint back to its method: the script, the model and the training images.

For fisher.py and the pictures, which run a script's own code and so know no method.
"""

import importlib.util
import symtable
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

import common
from small_data_ssl.images.store import Images
from small_data_ssl.plumbing import InputError
from small_data_ssl.training import former
from small_data_ssl.training.checkpoints import Checkpoint

HERE = Path(common.__file__).resolve().parent


def is_method(path: Path) -> bool:
    """Imports the file to see, unless it has no name Model: other programs must not be run."""
    try:
        names = symtable.symtable(path.read_bytes(), path, "exec").get_identifiers()  # type: ignore[arg-type]
        return "Model" in names and bool(import_script(path))
    except (OSError, SyntaxError, InputError):
        return False


def find_script(method: str) -> Path:
    """Only a method script in one of three folders, so that a checkpoint cannot name other code."""
    for folder in (Path(), HERE, HERE / "extras"):
        if Path(method).name == method and is_method(path := folder / f"{method}.py"):
            return path
    raise InputError(f"the checkpoint was made by {method}.py; give its path with --script")


def import_script(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"method_{path.stem}", path)
    if spec and spec.loader and path.is_file():
        sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        if issubclass(getattr(script, "Config", object), common.Config) and hasattr(
            script, "Model"
        ):
            return script
    raise InputError(f"{path} is no method script: a Python file with a Config and a Model")


def rebuild(checkpoint: Checkpoint, script_path: Path | None = None) -> tuple[Any, Any]:
    """The checkpoint's model, in training mode as its loss expects, and its Config."""
    path = script_path or find_script(checkpoint["method"])
    script = import_script(path)
    try:
        cfg = script.Config(
            **former.added(checkpoint["method"], script.Config) | checkpoint["config"]
        )
        model = script.Model(cfg)
        model.load_state_dict(checkpoint["model"])
    except (TypeError, KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"the checkpoint does not fit {path} as it is now: {cause}") from error
    return model, cfg


def trained_encoder(model: nn.Module) -> tuple[str, Any]:
    """The encoder that gets gradients, a student's and not its teacher's, with its name."""
    for name, module in model.named_modules():
        if hasattr(module, "pooled") and any(p.requires_grad for p in module.parameters()):
            return name, module
    raise InputError("the model trains no encoder from common.py")


def training_images(saved: Checkpoint, cfg: Any, data: str | None, cache: str | None) -> Images:
    cfg = replace(cfg, data=data or cfg.data, cache=cache or cfg.cache)
    try:
        images, _ = common.subset(cfg)
    except InputError as error:
        raise InputError(f"{error}. If the run's images have moved, give --data") from error
    if images.fingerprint() != saved["fingerprint"]:
        raise InputError(f"{cfg.data} holds other images than the run trained on; give --data")
    return images
