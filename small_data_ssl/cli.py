"""Flags and messages: a dataclass from the command line, one-line errors, and progress bars."""

import argparse
import importlib
import io
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from tqdm import tqdm

Settings = TypeVar("Settings")

# The default --cache. Colab's Google Drive times out on a data set's many files.
CACHE = "/content/data" if Path.cwd().is_relative_to("/content/drive") else "data"


class InputError(Exception):
    """A mistake in the user's flags or files. Its message is one line."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> Any:
        raise InputError(message)  # one line, without argparse's page of usage


def flag(default: Any, help: str, **valid: Any) -> Any:
    """A dataclass field that is also a flag. `least` and `most`, or `choices`, limit it."""
    return field(default=default, metadata={"help": help, **valid})


def positional(help: str, **valid: Any) -> Any:
    """A field with no default, which is typed without its name."""
    return flag(MISSING, help, **valid)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """What to type for the settings that differ from their defaults."""
    words = []
    for name, value in ((n, value) for n, value in settings.items() if value != defaults[n]):
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), *map(str, value if isinstance(value, tuple) else [value])]
    return words


def parse(
    config: type[Settings],
    argv: list[str] | None,
    description: str | None,
    recipe: Mapping[str, Any] | None = None,
) -> Settings:
    """The field `batch_size` is the flag --batch-size. `recipe` is what --recipe small sets."""
    parser, types = Parser(description=description), get_type_hints(config)
    own, shared = map(parser.add_argument_group, ("this script's flags", "shared flags"))
    if recipe:
        parser.usage = "%(prog)s [flags]"
        about_recipe = "use our small settings for a CPU; any flags that you type override them"
        own.add_argument("--recipe", choices=["small"], help=about_recipe)
    # A subclass that only overrides a default keeps the help and the limits of its parent.
    family: list[Any] = [parent for parent in reversed(config.__mro__) if is_dataclass(parent)]
    described = {f.name: f.metadata for parent in family for f in fields(parent) if f.metadata}
    for f in fields(family[-1]):
        about: Mapping[str, Any] = described.get(f.name, {})
        is_positional = f.default is MISSING and f.default_factory is MISSING
        text = about.get("help", "")
        if f.default not in (None, MISSING, ()):
            text += f" (default: {f.default})"
        group = shared if len(family) > 1 and hasattr(family[0], f.name) else own
        group.add_argument(
            f.name if is_positional else flag_name(f.name),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **how_to_read(types[f.name], about),
        )
    typed = vars(parser.parse_intermixed_args(argv))
    given = {**recipe, **typed} if recipe and typed.pop("recipe") else typed
    return config(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()})


def how_to_read(hint: Any, about: Mapping[str, Any]) -> dict[str, Any]:
    """argparse's options for a field of this type."""
    hint = get_args(hint)[0] if type(None) in get_args(hint) else hint  # of `int | None`
    kind, *rest = get_args(hint) or [hint]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    options: dict[str, Any] = {"type": kind, "choices": about.get("choices")}
    if "least" in about:
        options["type"] = bounded(kind, about["least"], about.get("most", math.inf))
    if get_origin(hint) is tuple:
        options |= {"nargs": "+"} if rest == [...] else {"nargs": 2, "metavar": ("LOW", "HIGH")}
    return options | ({"metavar": about["metavar"]} if "metavar" in about else {})


def bounded(kind: Any, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            valid = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {valid}, not {text}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse's "invalid int value"
    return number


def on_signals(handler: Callable[..., Any]) -> None:
    for number in (getattr(signal, x) for x in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal))):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)


def launch(main: Callable[[], object]) -> None:
    """Run a script. What the user can put right ends in one line and a non-zero exit."""
    on_signals(signal.default_int_handler)  # as Ctrl-C does, these then leave no partial file
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # on Windows, a pipe would be in cp1252
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        main()
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory")
    except KeyboardInterrupt:
        print("interrupted; what was saved is kept", file=sys.stderr)
        sys.exit(130)


def extra(package: str, purpose: str) -> Any:
    """Import a package that only some features need."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {package}: pip install {package}") from error


def is_quiet() -> bool:
    """Under torchrun, only the first process speaks."""
    return os.getenv("RANK", "0") != "0"


def note(message: str) -> None:
    if not is_quiet():
        tqdm.write(printable(message), file=sys.stderr)


def progress(items: Iterable[Any] | None, title: str, leave: bool = False, **options: Any) -> Any:
    """A progress bar, which redraws less often when it goes to a file."""
    options |= {"mininterval": 0.2 if sys.stderr.isatty() else 3, "miniters": 1}
    is_worker = threading.current_thread() is not threading.main_thread()  # its caller has the bar
    return tqdm(items, printable(title), leave=leave, disable=is_quiet() or is_worker, **options)


def printable(text: object) -> str:
    """A file's name may hold bytes that are no UTF-8. They become such as \\xe9."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
