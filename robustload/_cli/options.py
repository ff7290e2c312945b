"""Arguments that several commands share."""

import argparse
import os

from robustload._faults.quarantine import Quarantine
from robustload._scan.options import QUARANTINE_VARIABLE, UsageError


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def existing_quarantine(directory: str | None) -> Quarantine:
    """An empty folder counts. One that holds only other things is most likely a slip."""
    if not (directory := directory or os.environ.get(QUARANTINE_VARIABLE)):
        raise UsageError(f"name the quarantine directory, or set {QUARANTINE_VARIABLE}.")
    quarantine = Quarantine(directory)
    try:
        names = set(os.listdir(quarantine.directory))
        for name in (ours := names & {"entries", "samples", "crashes", "scans", "ranks"}):
            os.listdir(quarantine.directory / name)
    except FileNotFoundError:
        raise UsageError(
            f"{quarantine.directory} does not exist. A loader makes it with its first record, so "
            "either the name is wrong or no fault has been recorded."
        ) from None
    except OSError as error:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}.") from None
    if names and not ours:
        raise UsageError(
            f"{quarantine.directory} is no quarantine directory: it has no entries/, samples/ or "
            "crashes/. Name the loader's quarantine_dir; to check data, use `robustload scan`."
        )
    return quarantine
