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
from small_data_ssl.own.files import TABLES, is_image
from small_data_ssl.own.names import IMAGE_WORDS, Conflict, split_named, words
from small_data_ssl.own.table import is_our_table
from small_data_ssl.tables import NUMBER, read_table

LISTS = re.compile(r"(trainval)? ?(file)? ?(list|labels?|annotations?)?")  # which .txt are tables
PREDICTIONS = ["file", "label", "confidence"]  # what probe.py --predict writes: no true labels
ID_WORDS = IMAGE_WORDS | {"id", "imageid", "file", "filename", "filepath", "name", "path"}
ONE_HOT = "one column for each class"
LABEL = rf"(label|class|category|target)(s|es)?( ?(name|id))?|{ONE_HOT}"  # such columns' headings
GROUP = r"(patient|subject|case|slide|group)s? ?(u?id|no|number|name)?"
GROUP += r"|(person|participant|lesion|donor) ?u?id"
SPLIT = r"(data ?)?(split|set|subset|partition|usage|phase)s?"
YES, NO = {"1", "true", "yes"}, {"0", "false", "no"}
WHOLE = re.compile(r"0*([0-9]+)(?:[.,]0+)?")

Column = dict[str, str]  # image -> its cell
Find = Callable[[str], list[str]]  # a cell -> the images that it may mean


def plain(name: str) -> str:
    """A name without its case, its spare spaces and the way in which its accents are stored."""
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


def finder(names: Iterable[str], home: str) -> Find:
    """A cell means an image if one of the two paths ends with the other."""
    by_ending, by_path = defaultdict(list), defaultdict(list)
    for name in names:
        by_path[parts := key(home + name)].append(name)
        for start in range(len(parts)):
            by_ending[parts[start:]].append(name)

    def find(cell: str) -> list[str]:
        parts = key(cell)
        longer = (by_path.get(parts[start:]) for start in range(len(parts)))
        return by_ending.get(parts) or next(filter(None, longer), [])

    return find


def tidy(cells: list[str]) -> list[str]:
    """1, 1.0 and 1,0 are one value, and N/A is none. So is NA, if it stands among numbers."""
    distinct = dict.fromkeys(cells)
    has_words = any(not re.fullmatch(f"{NUMBER}|#?N/?A|NaN|nan|", cell) for cell in distinct)
    missing = ("N/A", "#N/A", "NaN", "nan", "" if has_words else "NA")
    whole = ("" if c in missing else re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", c) for c in distinct)
    return [*map(dict(zip(distinct, one_spelling(whole), strict=True)).__getitem__, cells)]


class Sheet:
    """One table, with its rows matched to images. `splits` is what the folders say of those."""

    def __init__(self, root: Path, name: str, find: Find, splits: Column) -> None:
        self.name, self.find, self.folder_splits = name, find, splits
        self.path = Path(os.path.normpath(root / name))
        _, header, numbered = read_table(self.path)
        rows = [[cell.strip() for cell in row] for row in numbered.values()]
        self.is_ours, first = is_our_table(header), header[0] if header else ""
        stem = "" if self.is_ours else self.path.stem
        self.is_submission = "submission" in stem.lower()
        self.split = "test" if self.is_submission else split_named(stem)[0]
        self.has_split_folder = bool(self.split) and self.split in splits.values()
        self.advice = ""  # for a probe, if its images have several labels
        is_row = is_image(first) or (find(first) and not ID_WORDS & set(words(first)[-1:]))
        if is_row and not self.is_ours:  # the table has no header
            header, rows = [f"column{i + 1}" for i in range(len(header))], [header, *rows]
        self.header = header
        ids = [*map(plain, header)].index("file") if self.is_ours else self.id_column(rows)
        self.split_column = self.find_split_column(rows, ids)
        pairs = [(self.image_of(row[ids], row), row) for row in rows]
        self.rows = [(image, row) for image, row in pairs if image]
        self.images = [image for image, _ in self.rows]
        others = (i for i, name in enumerate(header) if name and i not in (ids, self.split_column))
        read = list if self.is_ours else tidy
        self.columns = {header[i]: read([row[i] for _, row in self.rows]) for i in others}
        if strays := [row[ids] for image, row in pairs if not image]:
            note(f"{self.path}: {len(strays)} rows have no image, such as '{strays[0]}'")

    def id_column(self, rows: list[list[str]]) -> int:
        """The column that names most images. Bare numbers need a heading such as `id`."""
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
        """A column headed `split` or `is_valid`, or any column whose cells say train and test."""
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
        """If several images fit, the row's split decides, and then the names of their folders."""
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

    def under(self, heading: str) -> dict[str, list[str]]:
        return {name: c for name, c in self.columns.items() if plain(name) == plain(heading)}

    def choices(self) -> dict[str, list[str]]:
        """The columns that could be the label: those named so, or else all that say nothing."""
        if self.is_submission or self.header == PREDICTIONS:
            return {}
        columns = {n: c for n, c in self.columns.items() if not is_named(n, f"{SPLIT}|{GROUP}")}
        if named := {n: c for n, c in columns.items() if is_named(n, LABEL)}:
            first = min(named, key=lambda n: "".join(named[n]).isdigit())  # names, not numbers
            is_one = all(are_same_classes(named[first], cells) for cells in named.values())
            return {first: named[first]} if is_one else named
        if len(columns) > 1 and all(set(cells) <= {"0", "1"} for cells in columns.values()):
            rows = zip(*columns.values(), strict=True)
            return {ONE_HOT: ["\0".join(compress(columns, map(int, row))) for row in rows]}
        return {name: cells for name, cells in columns.items() if any(cells)}

    def named_labels(self) -> list[str]:
        """The choices that say that they are labels. A list of "path label" says so too."""
        is_list = self.header == ["column1", "column2"]
        return [name for name in self.choices() if is_list or is_named(name, LABEL)]

    def labels(self, heading: str, classes: Collection[str] = ()) -> Column:
        """The labels under that heading, or else in the only choice that holds those classes.

        Where images have several labels, the heading `label=ash` asks which of them have ash.
        """
        one = ""
        if "=" in heading and not self.under(heading):
            heading, _, one = heading.rpartition("=")
        choices = self.under(heading) if heading and not self.is_submission else self.choices()
        if known := {*map(plain, classes)}:
            choices = {name: c for name, c in choices.items() if known & {*map(plain, c)}}
        if len(choices) > 1:
            raise Conflict(f"no heading of {self.path} says which is the label", *choices, "none")
        found: dict[str, set[str]] = defaultdict(set)
        for name, cells in choices.items():
            if not one and is_measurement(cells, is_named=name in self.named_labels()):
                what = f"{name} in {self.path} has {len(set(cells))} values, so it is a measurement"
                way = "probe.py --export writes features to fit a regression on"
                raise Conflict(f"{what} or free text, and not a class. {way}", "none")
            between = "\0" if self.is_ours else separator(set(cells))
            parts = {cell: [*filter(None, re.split(between, cell))] for cell in set(cells)}
            for image, cell in zip(self.images, cells, strict=True):
                found[image].update(parts[cell])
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


def is_measurement(cells: list[str], is_named: bool) -> bool:
    """Over 20 values, which have fractions, or rarely repeat and are not headed as labels."""
    values = set(cells) - {""}
    are_numbers = all(re.fullmatch(NUMBER, value) for value in values)
    has_fractions = are_numbers and any(re.search("[.,]", value) for value in values)
    rarely_repeat = len(values) > len(cells) * (0.3 if are_numbers else 0.9)
    return len(values) > 20 and (has_fractions or (rarely_repeat and not is_named))


def separator(cells: set[str]) -> str:
    """What separates the labels within a cell.

    "ash,elm" is two labels if those occur in other cells too. "tench, Tinca tinca" is one.
    """
    counts = Counter(part for cell in cells for part in set(re.split(" *[,;|] *", cell)))
    for between, known in (" *[,;|] *", {p for p in counts if counts[p] > 1}), (" ", cells):
        lists = [parts for cell in cells if len(parts := re.split(between, cell)) > 1]
        if 2 * sum(known.issuperset(parts) for parts in lists) > len(lists):
            return between
    return "\0"


def is_named(heading: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(words(heading))))


def are_same_classes(first: list[str], second: list[str]) -> bool:
    """Whether two columns divide the rows in the same way, whatever they call the parts."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
