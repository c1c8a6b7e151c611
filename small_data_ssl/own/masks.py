"""Telling masks and other annotations from the images that they describe."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from small_data_ssl.own.names import split_named, words
from small_data_ssl.own.tiffs import require_room

MASK = r"masks?|labels?|ann(otation)?s?|seg(mentation)?s?|trimaps?|gts?|ground[ _-]?truths?"
ENDING = re.compile(rf"[ _.-]({MASK})([ _.-]?[0-9]+)?$")
NEGATIONS = {"no", "non", "not", "with", "without"}


def find_masks(root: Path, names: list[str]) -> set[str]:
    """A folder or an ending names them so. But `mask` and `Ford GT` can be classes, so they must
    also look like masks or, if the name says nothing else, have images of their own names."""
    stems = {name: name.rpartition("/")[2].rpartition(".")[0].lower() for name in names}
    signs = {folder: sign_in(folder) for folder in {name.rpartition("/")[0] for name in names}}
    is_negated = any(NEGATIONS & set(words(f)) and "mask" in f.lower() for f in signs)
    groups: dict[str, list[str]] = defaultdict(list)
    for name, stem in stems.items():
        ending = ENDING.search(stem)
        groups[signs[name.rpartition("/")[0]] or (f"*{ending[1]}" if ending else "")].append(name)
    unsigned = groups.pop("", [])
    images, masks = {stems[name] for name in unsigned}, flat_twins(root, unsigned)
    for sign, group in groups.items():
        is_paired = sum(ENDING.sub("", stems[name]) in images for name in group) > len(group) / 2
        is_plain = sign[0] == "*" or (sign != "mask" and re.fullmatch(MASK, split_named(sign)[1]))
        if (is_paired and is_plain) or (images and not is_negated and are_flat(root, group)):
            masks.update(group)
    return masks


def flat_twins(root: Path, names: list[str]) -> set[str]:
    """x.png beside x.jpg, where the files of one suffix look like masks and the others do not."""
    counts, twins = Counter(name.rpartition(".")[0] for name in names), defaultdict(list)
    for name in (name for name in names if counts[name.rpartition(".")[0]] > 1):
        twins[name.rpartition(".")[2].lower()].append(name)
    flat = [group for group in twins.values() if are_flat(root, group)]
    return {name for group in flat for name in group if len(flat) < len(twins)}


def sign_in(folder: str) -> str:
    """The last folder on a path that is named as masks are."""
    parts = [" ".join(words(part)) for part in reversed(folder.split("/"))]
    named = [part for part in parts if re.search(rf"\b({MASK})\b", part)]
    return next((part for part in named if not re.match("seg .", part)), "")  # seg_train is images


def are_flat(root: Path, names: list[str]) -> bool:
    """By a sample. A few shades cover nine tenths of a mask, and its background is about black."""

    def is_flat(name: str) -> bool:
        with Image.open(root / name) as image:
            require_room(image.width * image.height, 1)
            x = np.asarray(image if image.mode[0] in "IF" else image.convert("L"))
        shades, counts = np.unique(x, return_counts=True)
        return np.sort(counts)[-12:].sum() > 0.9 * x.size and shades[0] < 9

    try:
        return all(map(is_flat, names[:: 1 + len(names) // 5]))
    except Exception:  # decoding will report it
        return False
