"""The checksum of a run's code, which is all that decides its numbers.

That is the script, any files beside it that it imports, common.py, and the shared files with the
networks, the views and the optimisers. Comments, docstrings, help and messages are left out.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from small_data_ssl.disk import digest

ROOT = Path(__file__).resolve().parent.parent
SHARED = [f"small_data_ssl.{x}" for x in ("augment", "masks", "networks", "optimizers", "stepper")]
MESSAGES = {"note", "print", "warn"}  # the words given to these are for people, as an error's are
LOADED: dict[Path, bytes] = {}  # each script's text, from when it was imported or started


def code_of(script: Path, model: type | None = None) -> str:
    """`model` is for a notebook, which has no file to read."""
    texts = {name: text_of(name, ROOT) for name in SHARED}
    if model and not script.is_file():
        own, waiting = in_memory(model), ["common"]
    else:
        own, names = parsed(LOADED.get(script.resolve()) or script.read_bytes(), str(script))
        waiting = [*names]
    while waiting:
        name = waiting.pop()
        if name not in texts and not name.startswith(("small_data_ssl", "torch")):
            texts[name] = text_of(name, script.resolve().parent)
            waiting += parsed(texts[name], name)[1]
    return digest(own, [parsed(text, name)[0] for name, text in sorted(texts.items()) if text])


@cache
def parsed(text: bytes, name: str) -> tuple[str, tuple[str, ...]]:
    """The checksum of one file's code, and the modules that it imports."""
    tree = ast.parse(text, name)
    return digest(meaning(tree)), tuple(imports(tree))


def calling_script() -> Path:
    """The file from which our caller was called."""
    return Path(sys._getframe(2).f_globals.get("__file__", "notebook"))


def remember(script: str | None = None) -> None:
    """Keep the texts that Python has just loaded, so that a later edit is not taken for them."""
    for name in ("common", *SHARED):
        text_of(name, Path(script).resolve().parent if script else ROOT)
    with suppress(OSError):  # a notebook's cell may have a name, but no file
        if script:
            LOADED[Path(script).resolve()] = Path(script).read_bytes()


def text_of(module: str, folder: Path) -> bytes:
    """A module's source, if it lies in the script's folder or is ours, and otherwise nothing."""
    places = [] if folder == ROOT / "extras" else [folder]  # its common.py only passes ours on
    places += [ROOT] if "." not in module or module.startswith("extras.") else []
    paths = (place / f"{module.replace('.', '/')}.py" for place in places)
    if not (path := next(filter(Path.is_file, paths), None)):
        return b""
    spec = getattr(sys.modules.get(module), "__spec__", None)  # a reload makes a new one
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return vars(spec).setdefault("text", path.read_bytes())
    return path.read_bytes()


def imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{x.name}" for x in node.names))


def meaning(x: Any, is_message: bool = False) -> Any:
    """A syntax tree as plain lists, without the empty fields that a newer Python may add."""
    if isinstance(x, list):
        is_text = [isinstance(y, ast.Expr) and isinstance(y.value, ast.Constant) for y in x]
        return [meaning(y, is_message) for y, skip in zip(x, is_text, strict=True) if not skip]
    if not isinstance(x, ast.AST):
        return x
    if is_message and (isinstance(x, ast.JoinedStr) or isinstance(getattr(x, "value", 0), str)):
        return "words"
    called = ast.unparse(x.func).rpartition(".")[2] if isinstance(x, ast.Call) else ""
    if isinstance(x, ast.Call) and called == "flag":  # the default counts, and the help does not
        return meaning([x.args[:1], [k for k in x.keywords if k.arg != "help"]])
    is_message |= isinstance(x, ast.Raise) or called in MESSAGES
    fields = ((name, y) for name, y in ast.iter_fields(x) if name not in ("annotation", "returns"))
    parts = ((name, meaning(y, is_message)) for name, y in fields)
    return [type(x).__name__, *(part for part in parts if part[1] not in (None, []))]


def in_memory(model: Any) -> str:
    """A checksum of the functions that are defined around the model's class."""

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
