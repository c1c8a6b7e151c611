"""What a table says of a source's images: which file a row means, its class and its split."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from small_data_ssl.cli import InputError, note
from small_data_ssl.images.files import is_image
from small_data_ssl.images.names import IMAGE_WORDS, split_named, words
from small_data_ssl.tables import read_table

TABLES = (".csv", ".tsv")
PREDICTIONS = ("file", "label", "confidence")  # what probe.py --predict writes: no true labels
ID_WORDS = IMAGE_WORDS | {"id", "imageid", "file", "filename", "filepath", "name", "path"}
LABEL_HEADINGS = re.compile(r"(label|class|category|target)(s|es)?( ?(name|id))?")
SPLIT_HEADINGS = re.compile(r"(data ?)?(split|set|subset|partition|usage|phase)s?")
GROUP_HEADINGS = re.compile(r"(patient|subject|case|slide|group)s? ?(id|no|number|name)?")
YES, NO = {"1", "true", "yes"}, {"0", "false", "no"}
WHOLE = re.compile(r"0*([0-9]+)(?:[.,]0+)?")

Column = dict[str, str]  # image -> its cell


def key(path: str) -> tuple[str, ...]:
    """What is left of a path after a spreadsheet: no case, no suffix and no leading zeros."""
    *folders, file = path.casefold().replace("\\", "/").split("/")
    stem = file.rpartition(".")[0] if is_image(file) else file
    return (*folders, whole[1] if (whole := WHOLE.fullmatch(stem)) else stem)


class Finder:
    """From a cell to the images that it may mean: those with which it shares the longest ending."""

    def __init__(self, names: Iterable[str]) -> None:
        self.by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in names:
            parts = key(name)
            for start in range(len(parts)):
                self.by_ending[parts[start:]].append(name)

    def __call__(self, cell: str) -> list[str]:
        parts = key(cell)
        endings = (parts[start:] for start in range(len(parts)))
        return next((self.by_ending[end] for end in endings if end in self.by_ending), [])


class Sheet:
    """One table, with its rows matched to images. `splits` is what the folders say of those."""

    def __init__(self, root: Path, name: str, find: Finder, splits: dict[str, str]) -> None:
        self.name, self.path, self.find, self.folder_splits = name, root / name, find, splits
        self.split = "test" if self.is_submission else split_named(self.path.stem)[0]
        self.has_split_folder = bool(self.split) and self.split in splits.values()
        _, header, numbered = read_table(self.path)
        rows = [[cell.strip() for cell in row] for row in numbered.values()]
        if any(find(cell) and not ID_WORDS & set(words(cell)[-1:]) for cell in header[:1]):
            header, rows = [f"column{i + 1}" for i in range(len(header))], [header, *rows]
        self.header = header
        ids = self.id_column(rows)
        self.split_column = self.find_split_column(rows, ids)
        self.rows: list[tuple[str, list[str]]] = []
        self.strays = []
        for row in rows:
            if image := self.image_of(row[ids], self.split_in(row)):
                self.rows.append((image, row))
            else:
                self.strays.append(row[ids])
        self.others = [i for i, name in enumerate(header) if name and i != ids]

    @property
    def is_submission(self) -> bool:
        return "submission" in self.path.stem.lower()

    def id_column(self, rows: list[list[str]]) -> int:
        """The one that names most images. Bare numbers count only under a heading such as `id`."""
        found = []
        for i, heading in enumerate(self.header):
            cells, is_id = {row[i] for row in rows}, bool(ID_WORDS & set(words(heading)))
            named = [c for c in cells if (is_id or not WHOLE.fullmatch(c)) and self.find(c)]
            if named and (len(named) > 1 or is_id or is_image(named[0])):
                says_image = bool(IMAGE_WORDS & set(words(heading)))
                found.append((is_image(min(named)), says_image, len(named), -i))
        if not found:
            raise InputError(f"no column of {self.path} names an image; it begins {self.header}")
        most = max(count for _, _, count, _ in found)
        return -max(column for column in found if column[2] > most / 2)[3]

    def find_split_column(self, rows: list[list[str]], ids: int) -> int | None:
        """One that is named so, one of train and test under any name, or one such as is_valid."""
        for i, heading in ((i, heading) for i, heading in enumerate(self.header) if i != ids):
            cells = Counter(row[i].lower() for row in rows if row[i])
            named = {cell: split_named(cell) for cell in cells}
            plain = {cell: split for cell, (split, rest) in named.items() if split and not rest}
            is_mostly = 2 * sum(cells[cell] for cell in plain) > cells.total()
            if (
                (is_mostly and {"train"} < {*plain.values()})
                or (SPLIT_HEADINGS.fullmatch(heading.lower()) and any(s for s, _ in named.values()))
                or (split_named(heading)[1] == "is" and split_named(heading)[0] and {*cells} & YES)
            ):
                return i
        return None

    def split_in(self, row: list[str]) -> str:
        if self.split_column is None or not (cell := row[self.split_column].lower()):
            return self.split
        split, rest = split_named(self.header[self.split_column])
        if rest == "is":
            other = "test" if split == "train" else "train"
            return split if cell in YES else other if cell in NO else ""
        return split_named(cell)[0]

    def check_splits(self) -> None:
        for _, row in self.rows:
            if (i := self.split_column) is not None and row[i] and not self.split_in(row):
                raise InputError(f"{self.path}: the split '{row[i]}' is not train, val or test")

    def image_of(self, cell: str, split: str) -> str | None:
        """Of several, that in the table's split, in its folder, or written just as the cell is."""
        found, folder = self.find(cell), self.name.removesuffix(self.path.name)
        own = [name for name in found if self.folder_splits.get(name) == split]
        found = own if own or (self.has_split_folder and split == self.split) else found
        if not folder.startswith(".."):
            found = [name for name in found if name.startswith(folder)] or found
        if len(found) > 1:
            written = re.compile(r"(^|/)" + re.escape(cell.replace("\\", "/")) + r"(\.\w+)?$")
            found = [name for name in found if written.search(name)] or found
            found = [name for name in found if name == folder + cell] or found
        if len(found) > 1:
            raise InputError(f"{self.path}: '{cell}' could be {found[0]} or {found[1]}; give paths")
        return found[0] if found else None

    def cells(self, i: int) -> list[str]:
        """1, 1.0 and 1,0 are one class, and NA is none."""
        cells = (re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", row[i]) for _, row in self.rows)
        return ["" if cell in ("NA", "N/A", "#N/A", "NaN", "nan") else cell for cell in cells]

    def choices(self) -> dict[str, list[str]]:
        """The columns that could be the label: those named so, or else those whose cells repeat."""
        if self.is_submission or tuple(self.header) == PREDICTIONS:
            return {}
        columns = {self.header[i]: self.cells(i) for i in self.others if i != self.split_column}
        splits = [name for name in columns if SPLIT_HEADINGS.fullmatch(name.lower())]
        columns = {name: cells for name, cells in columns.items() if name not in splits}
        if named := {n: c for n, c in columns.items() if is_label_heading(n)}:
            first = min(
                named, key=lambda name: "".join(named[name]).isdigit()
            )  # names, not numbers
            is_one = all(agree(named[first], c) and agree(c, named[first]) for c in named.values())
            return {first: named[first]} if is_one else named
        marks = [[n for n in columns if columns[n][i] != "0"] for i in range(len(self.rows))]
        is_binary = all(set(cells) <= {"0", "1"} for cells in columns.values())
        if len(columns) > 1 and is_binary and all(len(marked) <= 1 for marked in marks):
            return {"one column for each class": ["".join(marked) for marked in marks]}
        found = {n: c for n, c in columns.items() if 1 < len(set(c) - {""}) <= 0.6 * len(c)}
        return {n: c for n, c in found.items() if not is_group_heading(n)} or found

    def groups(self, heading: str | None, labels: Column) -> Column:
        """From the column of that heading, or else from one named so that is not the label."""
        for i in self.others if heading != "none" else ():
            cells = dict(zip((image for image, _ in self.rows), self.cells(i), strict=True))
            is_label = all(labels.get(image) == cell for image, cell in cells.items() if cell)
            if heading and self.header[i].lower() != heading.strip().lower():
                continue
            if heading or (is_group_heading(self.header[i]) and not is_label):
                note(f"{self.path}: each {self.header[i]} stays on one side of a split")
                return cells
        return {}

    def labels(self, heading: str | None, classes: Collection[str] = ()) -> Column:
        """From the column of that heading, or that holds those classes, or the only choice."""
        if heading:
            wanted = [i for i in self.others if self.header[i].lower() == heading.strip().lower()]
            choices = {self.header[i]: self.cells(i) for i in wanted if not self.is_submission}
        else:
            choices = self.choices()
        if classes:
            choices = {name: cells for name, cells in choices.items() if set(cells) & set(classes)}
        if len(choices) > 1:
            raise InputError(
                f"{self.path}: the label could be {' or '.join(choices)}; "
                "choose with --label-column, which may also be none"
            )
        labels: Column = {}
        for name, cells in choices.items():
            for (image, _), label in zip(self.rows, cells, strict=True):
                if label and labels.setdefault(image, label) != label:
                    raise InputError(
                        f"{self.path} calls {image} both '{labels[image]}' and '{label}'; "
                        "keep one row for each image, or give --label-column none"
                    )
            note(f"{self.path}: {len(labels)} labels, from {name}")
        return labels

    def contradicts(self, folders: Column, are_numbered: bool) -> str | None:
        """A likely label that cuts across the class folders, if no column bears those out."""
        own = [folders.get(image, "") for image, _ in self.rows]
        if any(agree(own, self.cells(i)) and agree(self.cells(i), own) for i in self.others):
            return None
        across = (n for n, c in self.choices().items() if not agree(own, c) and not agree(c, own))
        return next((name for name in across if are_numbered or is_label_heading(name)), None)


def is_label_heading(heading: str) -> bool:
    return bool(LABEL_HEADINGS.fullmatch(" ".join(words(heading))))


def is_group_heading(heading: str) -> bool:
    return bool(GROUP_HEADINGS.fullmatch(" ".join(words(heading))))


def agree(first: list[str], second: list[str]) -> bool:
    """Whether a row's cell in the first column tells its cell in the second."""
    return len(set(zip(first, second, strict=True))) == len(set(first))
