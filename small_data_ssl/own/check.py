"""The check of a data set: what was read, and what would make a score on it misleading."""

import json
from collections import Counter, defaultdict

from small_data_ssl.cli import InputError, note
from small_data_ssl.images import UNLABELLED, Images, Splits
from small_data_ssl.own import holdout
from small_data_ssl.own.table import Entry, Layout
from small_data_ssl.tables import Row


def say_what_was_read(layout: Layout, read: dict[str, list[Entry]], report: Row, size: int) -> None:
    """Every command that reads a user's set begins with these lines."""
    counts = ", ".join(f"{len(entries)} {split}" for split, entries in read.items())
    skipped, root = report["skipped"], layout.root
    note(f"{layout.source.name}: read as {layout.kind}: {counts} images; {len(skipped)} skipped")
    for split, entries in read.items():
        sizes = Counter(entry.label for entry in entries)
        unlabelled = sizes.pop("", 0)
        parts = [f"{label} {sizes[label]}" for label in layout.classes if label in sizes]
        if len(parts) > 40:
            parts[5:] = [f"and so on, with {min(sizes.values())} to {max(sizes.values())} each"]
        said = [f"{len(sizes)} class{'es' if len(sizes) > 1 else ''} ({', '.join(parts)})"]
        said = (said if sizes else []) + ([f"{unlabelled} unlabelled"] if unlabelled else [])
        note(f"  {split}: {' and '.join(said)}")
    note(f"  {say_sizes(report['sizes'], size)}")
    for reason, count in Counter(e.left_out for e in layout.entries if e.left_out).items():
        first = next(entry.file for entry in layout.entries if entry.left_out == reason)
        note(f"  left out: {count} files, such as {first} ({reason})")
    for name, reason in skipped.items():
        note(f"warning: skipped {root / name}: {reason}")
    for remark, affected in report["remarks"].items():
        note(f"warning: {len(affected)} images, such as {root / affected[0]}, {remark}")
    if layout.advice:
        note(layout.advice)


def say_sizes(counts: list[tuple[tuple[int, int], int]], size: int) -> str:
    by_area = sorted(counts, key=lambda pair: pair[0][0] * pair[0][1])
    sizes = [original for original, count in by_area for _ in range(count)]
    low, middle, high = (f"{w} x {h}" for w, h in (sizes[0], sizes[len(sizes) // 2], sizes[-1]))
    span = low if len(counts) == 1 else f"from {low} to {high}, with a median of {middle}"
    said = f"size in pixels: {span}, resized to {size} x {size}"
    if max(sizes[len(sizes) // 2]) >= 4 * size:
        said += ". Fine detail is lost; if it matters, raise --image-size or cut them into tiles"
    return said


def copies_in(splits: Splits) -> list[list[tuple[str, str, int]]]:
    """For each picture that occurs more than once: the name, split and label of each copy."""
    pictures = defaultdict(list)
    for split, images in splits.items():
        if images.likeness and split != "trainval":
            shown = images[~images.is_blank()]
            firsts = images.likeness.first_copy[shown.rows.numpy()].tolist()
            for name, first, label in zip(shown.names, firsts, shown.labels.tolist(), strict=True):
                pictures[first].append((name, split, label))
    return [copies for copies in pictures.values() if len(copies) > 1]


def have_other_labels(copies: list[tuple[str, str, int]]) -> bool:
    return len({label for *_, label in copies} - {UNLABELLED}) > 1


def findings(splits: Splits, train: Images, test: Images) -> Row:
    """The check's columns in a table of scores, where a verdict finds them."""
    scored = holdout.scored_split(splits)
    return {
        "leaks": len(splits[scored].labelled()) - len(test) if scored else 0,
        "label_conflicts": sum(map(have_other_labels, copies_in(splits))),
        "test_lacks": json.dumps(holdout.lacking(test, train)[:20], ensure_ascii=False),
        "constant_guess": f"{100 * test.labels.bincount().max() / len(test):.2f}",
        "test_images": len(test),
    }


def sentences(found: Row) -> list[str]:
    """The findings in words. They may have come back from a table as text."""
    said, count = [], int(found["test_images"])
    if leaks := int(found["leaks"] or 0):
        what = "have a copy or a member of their group among the images used in training"
        said.append(f"{leaks} of the {leaks + count} test images {what}. They are not scored.")
    if conflicts := int(found["label_conflicts"] or 0):
        said.append(f"{conflicts} pictures occur more than once with different labels.")
    if lacking := json.loads(found["test_lacks"] or "[]"):
        said.append(f"The scored images lack these classes: {', '.join(lacking)}.")
    percent = float(found["constant_guess"])
    return [*said, f"A constant guess scores {percent:.1f}% on the {count} scored images."]


def report(splits: Splits, name: str) -> list[str]:
    """What prepare.py prints, and what `own` begins with."""
    pictures, said = copies_in(splits), []
    counts = [Counter(split for _, split, _ in copies) for copies in pictures]
    for split in (split for split in splits if split != "trainval"):
        if splits[split].likeness:
            within = sum(count[split] - 1 for count in counts if split in count)
            across = sum(count[split] for count in counts if len(count) > 1)
            what = f"{within} images repeat another of it, {across} have a copy in another split"
            said.append(f"In {split}, {what}, and {int(splits[split].is_blank().sum())} are blank.")
        for other in (other for other in splits if len(splits[split].labelled())):
            if lacking := holdout.lacking(splits[split], splits[other]):
                said.append(f"{split} lacks these classes of {other}: {', '.join(lacking[:20])}.")
                break
    try:
        return said + sentences(findings(splits, *holdout.for_probe(splits, name)))
    except InputError as error:
        conflicts = sum(map(have_other_labels, pictures))
        said += [f"{conflicts} pictures have copies with different labels."] * bool(conflicts)
        return [*said, f"No score is possible: {error}"]


def notes(splits: Splits) -> dict[str, str]:
    """What the check has to say about each image that was read, for the set's table."""
    said: dict[str, list[str]] = {name: [] for images in splits.values() for name in images.names}
    if "train" in splits and len(splits["train"].labelled()):
        _, test, leaks = holdout.divide(splits)
        for name, is_leak in zip(test.names, leaks.tolist(), strict=True):
            said[name].append("leak: its family is in training" if is_leak else "scored")
    for copies in copies_in(splits):
        differs = "; its copies have different labels" * have_other_labels(copies)
        first, second, *_ = (
            name for name, split, _ in sorted(copies, key=lambda c: c[1] != "train")
        )
        for name, *_ in copies:
            said[name].append(f"a copy of {second if name == first else first}{differs}")
    return {name: "; ".join(parts) for name, parts in said.items()}
