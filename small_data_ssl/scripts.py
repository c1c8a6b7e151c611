"""From a method's name, or a checkpoint, back to its script and its model.

For fisher.py, the pictures and the experiments, which use a script's own code and know no method.
"""

import ast
import importlib.util
import inspect
import sys
from dataclasses import fields
from pathlib import Path
from types import CodeType
from typing import Any

from small_data_ssl.cli import InputError
from small_data_ssl.disk import digest

ROOT = Path(__file__).resolve().parent.parent
RETIRED = {"mimetic", "sincos"}  # in stored frugal runs. They chose only the initial weights


def find(method: str) -> Path | None:
    """The user's own script, in the working folder, comes before ours."""
    places = (folder / f"{method}.py" for folder in (Path(), ROOT, ROOT / "extras"))
    return next((path for path in places if path.is_file()), None)


def code_of(path: Path, model: type | None = None) -> str:
    """What a script does, apart from its comments, docstrings and layout."""
    if model and not path.is_file():
        return code_in_memory(model)
    return digest(meaning(ast.parse(path.read_bytes(), path)))


def meaning(x: Any) -> Any:
    """A syntax tree as plain lists, without the empty fields that a newer Python may add."""
    if isinstance(x, list):
        is_text = [isinstance(y, ast.Expr) and isinstance(y.value, ast.Constant) for y in x]
        return [meaning(y) for y, is_docstring in zip(x, is_text, strict=True) if not is_docstring]
    if isinstance(x, ast.AST):
        parts = ((name, meaning(y)) for name, y in ast.iter_fields(x))
        return [type(x).__name__, *(part for part in parts if part[1] not in (None, []))]
    return x


def code_in_memory(model: Any) -> str:
    """The same for a notebook, which has no file: of the functions around the model's class."""

    def plain(x: Any) -> Any:
        if isinstance(x, CodeType):
            return x.co_code, x.co_names, plain((*map(around.get, x.co_names), *x.co_consts))
        if isinstance(x, tuple):
            return [*map(plain, x)]
        return x if isinstance(x, int | float | str) else None

    around = inspect.unwrap(model.forward).__globals__
    own = [x for x in around.values() if getattr(x, "__module__", "") == around.get("__name__")]
    own += [x for kind in own if isinstance(kind, type) for x in vars(kind).values()]
    functions = [inspect.unwrap(x) for x in own if inspect.isfunction(x)]
    return digest(sorted({digest(plain((f.__code__, f.__defaults__))) for f in functions}))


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
