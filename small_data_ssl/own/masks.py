"""Telling masks and other annotations from the images that they describe."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from small_data_ssl.own.names import IMAGE_WORDS, split_named, words
from small_data_ssl.own.tiffs import require_room

MASK = r"masks?|labels?|ann(otation)?s?|seg(mentation)?s?|trimaps?|gts?|ground[ _-]?truths?"
ENDING = re.compile(rf"[ _.-]({MASK})([ _.-]?[0-9]+)?$")


def find_masks(root: Path, names: list[str]) -> tuple[set[str], set[str]]:
    """The files whose names say that they are masks, and those that only seem to be masks.

    x_mask.png beside x.png says so, and so does masks/ beside images/. Elsewhere, `label` or
    `Ford GT` may be a class, so its files must also look like masks while the others do not.
    """
    stems = {name: name.rpartition("/")[2].rpartition(".")[0].lower() for name in names}
    signs = {folder: sign_in(folder) for folder in {name.rpartition("/")[0] for name in names}}
    signed: dict[str, list[str]] = defaultdict(list)
    for name, stem in stems.items():
        signed["*" if ENDING.search(stem) else signs[name.rpartition("/")[0]]].append(name)
    plain, folders = signed.pop("", []), [folder for folder in signs if not signs[folder]]
    images, masks, likely = {stems[name] for name in plain}, set(), set()
    has_images = bool(folders) and all(IMAGE_WORDS & set(words(folder)) for folder in folders)
    for sign, files in signed.items():
        is_paired = sum(ENDING.sub("", stems[name]) in images for name in files) > len(files) / 2
        is_bare = re.fullmatch(MASK, split_named(sign)[1])
        is_said = is_paired if sign == "*" else is_bare and has_images
        if is_said or (are_flat(root, files) and not are_flat(root, plain)):
            masks.update(files)
        elif is_bare and is_paired and len(folders) == 1:
            likely.update(files)
    counts, twins = Counter(name.rpartition(".")[0] for name in plain), defaultdict(list)
    for name in (name for name in plain if counts[name.rpartition(".")[0]] > 1):
        twins[name.rpartition(".")[2].lower()].append(name)  # such as x.png beside x.jpg
    flat = [files for files in twins.values() if are_flat(root, files)]
    return masks, likely.union(*flat) if len(flat) < len(twins) else likely


def sign_in(folder: str) -> str:
    """The last folder on a path that is named as masks are."""
    parts = [" ".join(words(part)) for part in reversed(folder.split("/"))]
    named = [part for part in parts if re.search(rf"\b({MASK})\b", part)]
    return next((part for part in named if not re.match("seg .", part)), "")  # seg_train is images


def are_flat(root: Path, names: list[str]) -> bool:
    """Whether, in a sample of the files, a few shades cover nine tenths and one is about black."""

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
