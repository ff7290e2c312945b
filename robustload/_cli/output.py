"""Deliver `Findings` as the arguments ask: as text or JSON, and as a page."""

import argparse
import sys

from robustload._scan import text
from robustload._scan.findings import Findings
from robustload._scan.options import UsageError
from robustload._scan.terminal import complain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--all", action="store_true", help="list every finding, not a few a cause")


def deliver(findings: Findings, args: argparse.Namespace) -> None:
    try:
        if args.json:
            sys.stdout.writelines(text.as_json(findings))
        else:
            say(*text.as_lines(findings, args.all))
        sys.stdout.flush()
    finally:  # the page is wanted even if `head` has stopped reading
        if args.html is not None:
            _write_page(findings, args.html)


def _write_page(findings: Findings, file: str) -> None:
    from robustload._scan.page import render

    try:
        render.write(findings, file)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror or error}") from None
    complain(f"Wrote {file}")
