"""`robustload release`: delete entries, so that their files are tried again, and the records of
samples with no file. Nothing else goes."""

import argparse
import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from robustload._cli import options
from robustload._faults.quarantine import Quarantine
from robustload._platform import path_key, when_free
from robustload._scan.findings import count_of
from robustload._scan.options import UsageError
from robustload._scan.stored import read_samples
from robustload._scan.terminal import complain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the quarantine directory")
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", help="files, or folders of files (default: all)"
    )
    parser.add_argument(
        "--samples", action="store_true", help="only clear the records of samples with no file"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list what would be released")


class _Record(NamedTuple):
    file: Path
    noun: str
    name: str
    paths: list[str]
    """The files by which the user can ask for the record."""


def run(args: argparse.Namespace) -> int:
    quarantine = options.existing_quarantine(args.directory)
    if "" in args.paths:
        raise UsageError("a PATH is empty. To release everything, give none.")
    real = functools.cache(os.path.realpath)
    wanted = {_key(form): path for path in args.paths for form in (path, real(path))}
    unmatched, released, failed = set(args.paths), Counter[str](), False
    for record in _records(quarantine, args.samples):
        files = [
            _key(os.path.join(home, name))
            for folder, name in map(os.path.split, record.paths)
            for home in (folder, real(folder))
        ]
        asked = {wanted[one] for file in files for one in (file, *file.parents) if one in wanted}
        if wanted and not asked:
            continue
        unmatched -= asked
        try:
            if not args.dry_run:
                when_free(functools.partial(record.file.unlink, missing_ok=True))
        except OSError as error:
            complain(f"Cannot release {record.name}: {error.strerror}")
            failed = True
        else:
            say(record.name)
            released[record.noun] += 1
    counts = released or {"sample" if args.samples else "file": 0}
    total = " and ".join(count_of(count, noun) for noun, count in counts.items())
    say(f"{'Would release' if args.dry_run else 'Released'} {total}.")
    for path in sorted(unmatched):
        complain(f"Not in quarantine: {os.path.abspath(path)}")
    return int(failed or bool(unmatched))


def _records(quarantine: Quarantine, only_samples: bool) -> Iterator[_Record]:
    def passed_over(file: Path, why: str) -> None:
        complain(f"Passed over {file}: {why}")

    for file, entry in () if only_samples else quarantine.entries(passed_over):
        yield _Record(file, "file", entry.path, [entry.path])
    for file, sample in read_samples(quarantine, passed_over):
        yield _Record(file, "sample", sample.name, sample.candidates)


def _key(path: str) -> PurePath:
    return PurePath(path_key(path))
