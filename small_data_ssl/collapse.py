"""Whether a run's features have collapsed, for the commands that would choose its checkpoint."""

from small_data_ssl.tables import Row, number


def has_collapsed(rows: list[Row]) -> bool:
    """Whether the effective rank ends near 1, or under a fifth of its highest value.

    The rows are those of a log or of a Fisher table. A healthy run's rank may dip on the way.
    """
    cells = (row.get("effective_rank") for row in rows)
    ranks = [number(cell, "effective_rank") for cell in cells if cell not in (None, "")]
    return bool(ranks) and ranks[-1] < max(1.5, max(ranks) / 5)
