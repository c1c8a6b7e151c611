"""From a method's name, or a checkpoint, back to its script and its model.

For fisher.py, the pictures and the experiments, which use a script's own code and know no method.
"""

import importlib.util
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from small_data_ssl.checksum import ROOT
from small_data_ssl.cli import InputError

RETIRED = {"mimetic", "sincos"}  # in stored frugal runs. They chose only the initial weights


def find(method: str) -> Path | None:
    """The user's own script, in the working folder, comes before ours."""
    places = (folder / f"{method}.py" for folder in (Path(), ROOT, ROOT / "extras"))
    return next((path for path in places if path.is_file()), None)


def load(path: Path) -> Any:
    """Importing a file runs it, and a stranger's checkpoint may name any: so look at it first."""
    spec = importlib.util.spec_from_file_location(f"method_{path.stem}", path)
    if spec and spec.loader and all(name in path.read_bytes() for name in (b"Config", b"Model")):
        sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        if {"Config", "Model"} <= vars(script).keys():
            return script
    raise InputError(f"{path} is no method script, with a Config and a Model; give --script")


def rebuild(checkpoint: dict[str, Any], path: Path | None = None) -> tuple[Any, Any]:
    """The checkpoint's model, in training mode as its loss expects, and its Config."""
    if not (path := path or find(Path(checkpoint["method"]).name)):
        made = f"the checkpoint was made by {checkpoint['method']}.py"
        raise InputError(f"{made}; give its path with --script")
    script = load(path)
    config, known = checkpoint["config"], {f.name for f in fields(script.Config)}
    if unknown := config.keys() - known - RETIRED:
        raise InputError(f"the checkpoint does not fit {path}, which has no {min(unknown)}")
    model = script.Model(cfg := script.Config(**{name: config[name] for name in known & {*config}}))
    try:
        model.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"the checkpoint does not fit {path} as it is now: {cause}") from error
    return model, cfg
