"""Which columns of a table hold groups, such as patients, whose images must stay together."""

import shlex
from collections import Counter, defaultdict

from small_data_ssl.cli import InputError, note
from small_data_ssl.own.labels import GROUP, LABEL, Column, Sheet, is_named, plain
from small_data_ssl.own.table import BETWEEN_GROUPS


def find_groups(sheets: list[Sheet], chosen: str | None, labels: Column) -> tuple[Column, str]:
    """Each image's groups, and a question for the user if a column only seems to hold groups."""
    wanted = {plain(name) for name in [chosen, *chosen.split(",")]} if chosen else set()
    columns: dict[str, Column] = defaultdict(dict)  # by heading, of all tables together
    likely = []
    for sheet in sheets if chosen != "none" else ():
        own = [labels.get(image, "") for image in sheet.images]
        names = [n for n in sheet.columns if (plain(n) in wanted if chosen else is_named(n, GROUP))]
        names = [name for name in names if chosen or sheet.columns[name] != own]
        if not (chosen or sheet.is_ours):
            others = (n for n in sheet.columns if n not in names and not is_named(n, LABEL))
            likely += [name for name in others if seems_a_group(sheet, name, own, names)]
        for name in sheet.columns.keys() & {*names, *likely}:
            for image, cell in zip(sheet.images, sheet.columns[name], strict=True):
                if cell:
                    columns[plain(name)][image] = cell
    if chosen not in (None, "none") and not columns:
        raise InputError(f"the set has no table with groups under '{chosen}'")
    # The widest groups come first, and give a family its name. A column that shares no image with
    # them may be the same column of another table, under another heading.
    used = sorted(columns, key=lambda name: (len({*columns[name].values()}), name))
    groups = defaultdict(list)
    for name in used:
        is_first = name == used[0] or columns[name].keys().isdisjoint(columns[used[0]])
        for image, cell in columns[name].items():
            groups[image].append(cell if is_first else f"{name}={cell}")
    found = {image: BETWEEN_GROUPS.join(cells) for image, cells in groups.items()}
    if likely:
        what = f"images with the same {likely[0]} have the same label, as a patient's scans would"
        flag = f"--group-column {shlex.quote(','.join(used))}"
        return found, f"{what}. Give {flag} to keep them together, or else --group-column none"
    if used:
        note(f"images with the same {' or '.join(used)} all go to training, or all to the test")
    return found, ""


def seems_a_group(sheet: Sheet, name: str, labels: list[str], found_in: list[str]) -> bool:
    """Whether nearly every value that repeats has one label, more often than chance allows.

    A column that only renames the classes is no group. Nor does a column matter if each of its
    values lies within one of the groups that the columns `found_in` give.
    """
    rows: dict[str, list[int]] = defaultdict(list)
    for i, cell in enumerate(sheet.columns[name]):
        rows[cell] += [i] if cell and labels[i] else []
    repeated = [same for same in rows.values() if len({sheet.images[i] for i in same}) > 1]
    for cells in map(sheet.columns.__getitem__, found_in):
        repeated = [same for same in repeated if len({cells[i] or i for i in same}) > 1]
    pure = [same for same in repeated if len({labels[i] for i in same}) == 1]
    sizes = Counter(filter(None, labels))
    chance = sum((size / sizes.total()) ** 2 for size in sizes.values())  # that two labels agree
    is_unlikely = chance ** sum(len(same) - 1 for same in pure) < 0.001
    return is_unlikely and len(pure) > 0.9 * len(repeated) and len(rows.keys() - {""}) > len(sizes)
