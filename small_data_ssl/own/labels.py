"""What a table says of a source's images: which file a row means, its class and its split."""

import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import compress
from pathlib import Path

from small_data_ssl.cli import InputError, note
from small_data_ssl.own.files import is_image
from small_data_ssl.own.names import IMAGE_WORDS, Conflict, are_numbered, split_named, words
from small_data_ssl.tables import read_table

TABLES = (".csv", ".tsv", ".jsonl", ".txt")
LISTS = re.compile(r"(trainval)? ?(file)? ?(list|labels?|annotations?)?")  # which .txt are tables
PREDICTIONS = ("file", "label", "confidence")  # what probe.py --predict writes: no true labels
ID_WORDS = IMAGE_WORDS | {"id", "imageid", "file", "filename", "filepath", "name", "path"}
LABEL = r"(label|class|category|target)(s|es)?( ?(name|id))?"  # the headings of such columns
GROUP = r"(patient|subject|case|slide|group)s? ?(id|no|number|name)?"
SPLIT = r"(data ?)?(split|set|subset|partition|usage|phase)s?"
YES, NO = {"1", "true", "yes"}, {"0", "false", "no"}
WHOLE = re.compile(r"0*([0-9]+)(?:[.,]0+)?")
ONE_HOT = "one column for each class"

Column = dict[str, str]  # image -> its cell


def plain(name: str) -> str:
    """As people mean it, whatever its case, its spaces and the way its accents are stored."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def one_spelling(labels: Iterable[str]) -> list[str]:
    """Each label as it was first written. The letters A and a stay two classes."""
    first: dict[str, str] = {}
    return [first.setdefault(plain(label) if label[1:] else label, label) for label in labels]


def key(path: str) -> tuple[str, ...]:
    """What is left of a path after a spreadsheet: no case, no suffix and no leading zeros."""
    *folders, file = plain(path).replace("\\", "/").rpartition("./")[2].split("/")
    stem = file.rpartition(".")[0] if is_image(file) else file
    return (*folders, whole[1] if (whole := WHOLE.fullmatch(stem)) else stem)


def is_table(name: str) -> bool:
    """Most .txt files are something else, so those must be named as train.txt or labels.txt is."""
    stem, suffix = Path(name).stem, Path(name).suffix.lower()
    return bool(LISTS.fullmatch(split_named(stem)[1])) if suffix == ".txt" else suffix in TABLES


class Finder:
    """From a cell to the images that it may mean. One of the two paths must end with the other."""

    def __init__(self, names: Iterable[str], home: str) -> None:
        self.by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self.by_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in names:
            self.by_path[parts := key(home + name)].append(name)
            for start in range(len(parts)):
                self.by_ending[parts[start:]].append(name)

    def __call__(self, cell: str) -> list[str]:
        parts = key(cell)
        longer = (self.by_path.get(parts[start:]) for start in range(len(parts)))
        return self.by_ending.get(parts) or next(filter(None, longer), [])


class Sheet:
    """One table, with its rows matched to images. `splits` is what the folders say of those."""

    def __init__(self, root: Path, name: str, find: Finder, splits: dict[str, str]) -> None:
        self.name, self.find, self.folder_splits = name, find, splits
        self.path = Path(os.path.normpath(root / name))
        self.is_submission = "submission" in self.path.stem.lower()
        self.split = "test" if self.is_submission else split_named(self.path.stem)[0]
        self.has_split_folder = bool(self.split) and self.split in splits.values()
        self.advice = ""  # for a probe, if its images have several labels
        _, header, numbered = read_table(self.path)
        rows = [[cell.strip() for cell in row] for row in numbered.values()]
        first = header[0] if header else ""  # if it names an image, the table has no header
        if is_image(first) or (find(first) and not ID_WORDS & set(words(first)[-1:])):
            header, rows = [f"column{i + 1}" for i in range(len(header))], [header, *rows]
        self.header = header
        ids = self.id_column(rows)
        self.split_column = self.find_split_column(rows, ids)
        self.others = [i for i, name in enumerate(header) if name and i != ids]
        pairs = [(self.image_of(row[ids], row), row) for row in rows]
        self.rows = [(image, row) for image, row in pairs if image]
        self.images = [image for image, _ in self.rows]
        if strays := [row[ids] for image, row in pairs if not image]:
            note(f"{self.path}: {len(strays)} rows have no image, such as '{strays[0]}'")

    def id_column(self, rows: list[list[str]]) -> int:
        """The one that names most images. Bare numbers count only under a heading such as `id`."""
        found = []
        for i, heading in enumerate(self.header):
            cells = {row[i] for row in rows}
            is_id = heading == "column1" or bool(ID_WORDS & set(words(heading)))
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
            bare = {cell: split for cell, (split, rest) in named.items() if split and not rest}
            is_mostly = 2 * sum(cells[cell] for cell in bare) > cells.total()
            is_split = re.fullmatch(SPLIT, heading, re.I) and any(s for s, _ in named.values())
            is_flag = split_named(heading)[1] == "is" and split_named(heading)[0] and {*cells} & YES
            if (is_mostly and {"train"} < {*bare.values()}) or is_split or is_flag:
                return i
        return None

    def split_in(self, row: list[str]) -> str:
        if self.split_column is None or not (cell := row[self.split_column].lower()):
            return self.split
        split, rest = split_named(self.header[self.split_column])
        if rest == "is" and cell in YES | NO:
            return split if cell in YES else "test" if split == "train" else "train"
        if not split_named(cell)[0]:
            raise Conflict(f"{self.path}: the split '{cell}' is not train, val or test")
        return split_named(cell)[0]

    def image_of(self, cell: str, row: list[str]) -> str | None:
        """Of several, that in the row's split, by the table, or in a folder that either names."""
        if not (found := self.find(cell)):
            return None
        split, folder = self.split_in(row), self.name.removesuffix(self.path.name)
        own = [name for name in found if self.folder_splits.get(name) == split]
        found = own if own or (self.has_split_folder and split == self.split) else found
        written = f"/{cell}".replace("\\", "/")
        clues: list[Callable[[str], bool]] = [
            lambda name: name.startswith(folder),
            lambda name: any(f"/{x}".endswith(written) for x in (name, name.rpartition(".")[0])),
            lambda name: name == folder + cell,
            lambda name: (up := Path(name).parent.name) in row or self.path.stem.endswith(f" {up}"),
        ]
        for clue in clues if len(found) > 1 else ():
            found = [*filter(clue, found)] or found
        if len(found) > 1:
            raise Conflict(f"{self.path}: '{cell}' could be {found[0]} or {found[1]}", "folder1")
        return found[0] if found else None

    def cells(self, i: int) -> list[str]:
        """1, 1.0 and 1,0 are one class, and NA is none."""
        cells = (re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", row[i]) for _, row in self.rows)
        return one_spelling("" if c in ("NA", "N/A", "#N/A", "NaN", "nan") else c for c in cells)

    def under(self, heading: str) -> dict[str, list[str]]:
        found = (i for i in self.others if plain(self.header[i]) == plain(heading))
        return {self.header[i]: self.cells(i) for i in found}

    def choices(self) -> dict[str, list[str]]:
        """The columns that could be the label: those named so, or else those whose cells repeat."""
        if self.is_submission or tuple(self.header) == PREDICTIONS:
            return {}
        usable = (i for i in self.others if not re.fullmatch(SPLIT, self.header[i], re.I))
        columns = {self.header[i]: self.cells(i) for i in usable if i != self.split_column}
        if named := {n: c for n, c in columns.items() if is_named(n, LABEL)}:
            first = min(named, key=lambda n: "".join(named[n]).isdigit())  # names, not numbers
            is_one = all(agree(named[first], c) and agree(c, named[first]) for c in named.values())
            return {first: named[first]} if is_one else named
        if len(columns) > 1 and all(set(cells) <= {"0", "1"} for cells in columns.values()):
            rows = zip(*columns.values(), strict=True)
            return {ONE_HOT: ["\0".join(compress(columns, map(int, row))) for row in rows]}
        found = {n: c for n, c in columns.items() if 1 < len(set(c) - {""}) <= 0.6 * len(c)}
        return {n: c for n, c in found.items() if not is_named(n, GROUP)} or found

    def groups(self, heading: str | None, labels: Column) -> Column:
        """From the column of that heading, or else from one named so that is not the label."""
        for name in [heading] if heading else (h for h in self.header if is_named(h, GROUP)):
            for cells in self.under(name).values() if heading != "none" else ():
                groups = dict(zip(self.images, cells, strict=True))
                if heading or any(labels.get(image) != g for image, g in groups.items() if g):
                    note(f"{self.path}: each {name} stays on one side of a split")
                    return groups
        return {}

    def labels(self, heading: str | None, classes: Collection[str] = ()) -> Column:
        """From the column of that heading, or that holds those classes, or the only choice.

        Where images have several labels, the heading `label=ash` asks which of them have ash.
        """
        one = ""
        if heading and "=" in heading and not self.under(heading):
            heading, _, one = heading.rpartition("=")
        choices = self.under(heading) if heading and not self.is_submission else self.choices()
        if known := {*map(plain, classes)}:
            choices = {name: c for name, c in choices.items() if known & {*map(plain, c)}}
        if len(choices) > 1:
            what = f"{self.path}: the label could be {' or '.join(choices)}"
            raise Conflict(what, *choices, "none")
        found: dict[str, set[str]] = defaultdict(set)
        for name, cells in choices.items():
            between = separator(set(cells))
            for image, cell in zip(self.images, cells, strict=True):
                found[image].update(filter(None, re.split(between, cell)))
            if one:
                has = {image for image in found if plain(one) in map(plain, found[image])}
                return {image: one if image in has else f"not {one}" for image in found}
            if several := [image for image in found if len(found[image]) > 1]:
                first, second, *_ = sorted(found[several[0]])
                flag = shlex.quote(first if name == ONE_HOT else f"{name}={first}")
                what = f"{self.path} gives {len(several)} images several labels"
                example = f"{several[0]} has both '{first}' and '{second}'"
                self.advice = f"{what}, as {example}. To score one, give --label-column {flag}"
                return {}
            note(f"{self.path}: {sum(map(len, found.values()))} labels, from {name}")
        return {image: label for image, labels in found.items() for label in labels}

    def contradicts(self, folders: Column) -> str | None:
        """A likely label that cuts across the class folders, if no column bears those out."""
        own, classes = [folders[image] for image in self.images], set(folders.values())
        if len(set(own)) == 1:  # it divides one folder, which may be the whole set
            is_all = len(set(self.images)) > 0.8 * len(folders) or are_numbered(classes)
            dividing = (name for name, cells in self.choices().items() if len(set(cells)) > 1)
            return next((name for name in dividing if is_all and len(classes) > 1), None)
        if any(agree(own, self.cells(i)) and agree(self.cells(i), own) for i in self.others):
            return None
        across = (n for n, c in self.choices().items() if not agree(own, c) and not agree(c, own))
        return next((n for n in across if are_numbered(classes) or is_named(n, LABEL)), None)


def separator(cells: set[str]) -> str:
    """What parts a cell's labels. "ash,elm" is two if those recur; "tench, Tinca tinca" is one."""
    counts = Counter(part for cell in cells for part in set(re.split(" *[,;|] *", cell)))
    for between, known in (" *[,;|] *", {p for p in counts if counts[p] > 1}), (" ", cells):
        lists = [parts for cell in cells if len(parts := re.split(between, cell)) > 1]
        if 2 * sum(known.issuperset(parts) for parts in lists) > len(lists):
            return between
    return "\0"


def is_named(heading: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(words(heading))))


def agree(first: list[str], second: list[str]) -> bool:
    """Whether a row's cell in the first column tells its cell in the second."""
    return len(set(zip(first, second, strict=True))) == len(set(first))
