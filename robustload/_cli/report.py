"""`robustload report`: what a quarantine directory holds."""

import argparse

from robustload._cli import options, output
from robustload._scan.report import read_quarantine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        nargs="?",
        help=f"the quarantine directory (default: ${options.VARIABLE})",
    )
    output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    quarantine = options.existing_quarantine(args.directory)
    output.check(args)
    findings = read_quarantine(quarantine)
    output.deliver(findings, args)
    return findings.status()
