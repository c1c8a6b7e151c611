"""Defaults that a script has since changed. What was begun with them goes on with them."""

from dataclasses import asdict
from typing import Any

Settings = dict[str, Any]

# The flags that came with today's recipe, each at the value that gives the former one.
ADDED: dict[str, Settings] = {"frugal": {"pool": "cls", "mix": 0.0, "mild": True}}
CHANGED: dict[str, Settings] = {
    "frugal": {"crops": 7, "temperature": 0.1, "weight_decay": 0.05}
    | {"whiten": True, "mimetic": True, "sincos": True}
}


def added(method: str, config: type) -> Settings:
    """What older files lack. A user's copy of the former script lacks it too, and needs nothing."""
    flags = ADDED.get(method, {})
    return flags if all(hasattr(config, name) for name in flags) else {}


def is_former(method: str, stored: Settings) -> bool:
    """Whether a run's stored config is of the former recipe."""
    return method in ADDED and all(stored.get(name, x) == x for name, x in ADDED[method].items())


def as_meant(method: str, cfg: Any, typed: set[str]) -> Settings:
    """The former defaults that a command left alone; none if it uses a flag that is newer."""
    today, new = asdict(type(cfg)()), added(method, type(cfg))
    chosen = typed | {name for name in today if getattr(cfg, name) != today[name]}
    if not new or chosen & new.keys():
        return {}
    return {name: x for name, x in (new | CHANGED[method]).items() if name not in chosen}
