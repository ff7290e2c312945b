"""`robustload report`: what a quarantine directory holds."""

import argparse

from robustload._cli import options, output
from robustload._scan.options import QUARANTINE_VARIABLE, check_page_file
from robustload._scan.report import read_quarantine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        nargs="?",
        help=f"the quarantine directory (default: ${QUARANTINE_VARIABLE})",
    )
    output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    quarantine = options.existing_quarantine(args.directory)
    check_page_file(args.html)
    findings = read_quarantine(quarantine)
    output.deliver(findings, args)
    return findings.status()
