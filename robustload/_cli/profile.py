"""`robustload profile`: where a dataset's time goes, and the settings that load it fastest."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from robustload._cli import options
from robustload._platform import crash_quietly
from robustload._scan.terminal import complain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="module:factory",
        help="a dataset, a DataLoader or its wrapper, or what makes one without arguments",
    )
    add(
        "--step",
        metavar="SECONDS",
        type=options.seconds,
        help="how long training takes for one batch, to tell whether the loader keeps up",
    )
    add(
        "--seconds",
        metavar="SECONDS",
        type=options.seconds,
        default=60.0,
        help="the most time to spend on measuring (default: 60)",
    )
    add("--batch-size", metavar="N", type=options.count, help="for a bare dataset (default: 32)")
    add("--json", action="store_true", help="print JSON in place of text")


def run(args: argparse.Namespace) -> int:
    from robustload._profile import report
    from robustload._profile.run import run_profile
    from robustload._profile.target import Target

    crash_quietly()
    # The user's modules must get no `__pycache__`, from here or from a spawned worker.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    announce = complain if sys.stderr.isatty() else lambda _: None
    with _output_on_stderr():
        target = Target(args.target, args.batch_size, args.step)
        profile = run_profile(target, args.seconds, announce)
    if args.json:
        print(json.dumps(report.as_json(profile), indent=2))
    else:
        say(*report.as_lines(profile))
    return 1 if profile.lost else 0


@contextmanager
def _output_on_stderr() -> Iterator[None]:
    """A dataset may print, in a spawned worker or from C too, and stdout may be JSON."""
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
