"""What a dataset says while it opens: everything that it leaves out is counted and named."""

import logging
from collections.abc import Sequence


def notice(message: str) -> None:
    logging.getLogger("robustload").warning("robustload: %s", message)


def some(values: Sequence[object], most: int = 10) -> str:
    """The first values, quoted, and the number of those that follow."""
    shown = ", ".join(map(repr, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"
