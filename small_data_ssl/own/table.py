"""The table that every set of images becomes, and that table as a file which --data reads back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from small_data_ssl.tables import Row

BETWEEN_GROUPS = " | "  # in the cell of an image that has several, such as a patient and a slide


class Entry(NamedTuple):
    file: str  # a path from the set's root
    label: str = ""
    split: str = "train"  # or val, test, unlabelled, or VTAB's trainval
    group: str = ""
    left_out: str = ""  # the reason, if the file is not used


@dataclass
class Layout:
    source: Path  # the folder, table, .npz or single image that was read
    kind: str
    entries: list[Entry]
    classes: Sequence[str] = ()
    is_published: bool = False
    advice: str = ""  # how to score one label, if images have several
    doubt: str = ""  # what the user must settle. Until then, the entries are only a draft

    @property
    def root(self) -> Path:
        is_inside = self.source.is_dir() or self.source.suffix.lower() == ".npz"
        return self.source if is_inside else self.source.parent

    def rows(self, path: Path) -> dict[str, Row]:
        """Each file's row in a table at that path. Paths are relative if it lies above the set."""
        root, home = self.root.resolve(), path.resolve().parent
        root = root.relative_to(home) if root.is_relative_to(home) else root
        entries = (entry for entry in self.entries if entry.split != "trainval")
        return {e.file: e._asdict() | {"file": (root / e.file).as_posix()} for e in entries}


def is_our_table(header: list[str]) -> bool:
    """Such a table is taken as it stands: its paths are exact, and its labels are literal."""
    return {"file", "left_out"} <= {heading.lower() for heading in header}
