"""`robustload release`: delete entries, so that their files are tried again. Nothing else goes."""

import argparse
import functools
import os

from robustload._cli import options
from robustload._platform import path_key, when_free
from robustload._scan.findings import count_of
from robustload._scan.options import UsageError
from robustload._scan.terminal import complain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the quarantine directory")
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", help="files, or folders of files (default: all)"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list what would be released")


def run(args: argparse.Namespace) -> int:
    quarantine = options.existing_quarantine(args.directory)
    if "" in args.paths:
        raise UsageError("a PATH is empty. To release everything, give none.")
    real = functools.cache(os.path.realpath)
    wanted = {path_key(form): path for path in args.paths for form in (path, real(path))}
    unmatched, released, failed = set(args.paths), 0, False
    for file, entry in quarantine.entries(lambda f, why: complain(f"Passed over {f}: {why}")):
        folder, name = os.path.split(entry.path)
        places = {
            place
            for path in (entry.path, os.path.join(real(folder), name))
            for place in _upwards(path_key(path))
        }
        if wanted and places.isdisjoint(wanted):
            continue
        unmatched -= {wanted[place] for place in places if place in wanted}
        try:
            if not args.dry_run:
                when_free(functools.partial(file.unlink, missing_ok=True))
        except OSError as error:
            complain(f"Cannot release {entry.path}: {error.strerror}")
            failed = True
        else:
            say(entry.path)
            released += 1
    say(f"{'Would release' if args.dry_run else 'Released'} {count_of(released, 'file')}.")
    for path in sorted(unmatched):
        complain(f"Not in quarantine: {os.path.abspath(path)}")
    return int(failed or bool(unmatched))


def _upwards(path: str) -> list[str]:
    """A path and the folders that it lies in."""
    parent = os.path.dirname(path)
    return [path] if parent == path else [path, *_upwards(parent)]
