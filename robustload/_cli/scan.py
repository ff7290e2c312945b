"""`robustload scan`: check a dataset before training. Nothing is ever written inside the data."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import fields

from robustload._cli import options, output
from robustload._scan.causes import SEVERITIES
from robustload._scan.options import FORMATS, MOST_WORKERS, QUARANTINE_VARIABLE, ScanOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        metavar="PATH",
        nargs="+",
        help="a project, a folder or list of images, a data.yaml, a CSV, an image, or "
        "module:factory; several are compared as splits",
    )
    partner = parser.add_mutually_exclusive_group().add_argument
    partner("--masks", metavar="DIR", help="the folder of the images' masks")
    partner(
        "--annotations", metavar="PATH", help="the folder of annotations, or a COCO or CVAT file"
    )
    add("--format", choices=FORMATS, help="that of the annotations")
    add("--root", metavar="DIR", help="the folder that a CSV's or a list's file names start from")
    add("--image-column", metavar="NAME", type=_column, help="a CSV's column of file names")
    add(
        "--label-column",
        metavar="NAME",
        type=_column,
        action="append",
        help="its label column; may be repeated",
    )
    add("--label-separator", metavar="TEXT", help="what parts several labels in one of its cells")
    add("--encoding", metavar="NAME", help="that of the CSV or the annotations, such as cp1250")
    add(
        "--quarantine-dir",
        metavar="DIR",
        help="record bad files for training, and all files for the next scan "
        f"(default: ${QUARANTINE_VARIABLE})",
    )
    add(
        "--export",
        metavar="DIR",
        help="make the project again in this new or empty folder, without its errors and leaks",
    )
    add("--fresh", action="store_true", help="read unchanged files again")
    add("--thorough", action="store_true", help="try Pillow and torchvision on every file")
    add("--workers", metavar="N", type=_count, help="default: one a core")
    add("--ray", action="store_true", help="spread the work over a Ray cluster")
    add(
        "--timeout",
        metavar="SECONDS",
        type=options.seconds,
        help="time on one file after which a worker counts as hung (default: 60)",
    )
    add(
        "--fail-on",
        choices=SEVERITIES,
        default="warning",
        help="the lightest finding that gives exit status 1 (default: warning)",
    )
    output.add_arguments(parser)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MOST_WORKERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MOST_WORKERS}")
    return int(text)


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def run(args: argparse.Namespace) -> int:
    from robustload._scan.run import run_scan

    given = {field.name: getattr(args, field.name) for field in fields(ScanOptions)}
    if len(args.label_column or ()) == 1:
        given["label_column"] = args.label_column[0]
    settings = ScanOptions(**{name: value for name, value in given.items() if value is not None})
    with redirect_stdout(sys.stderr):  # a user's dataset may print, and stdout may be JSON
        project = run_scan(args.paths, settings)
    findings = project.findings
    try:
        if args.export is not None and not findings.interrupted:
            from robustload._scan.export.plan import export

            findings.export = export(project, args.export)
    finally:  # the findings are wanted even if the export is refused
        output.deliver(findings, args)
    return 130 if findings.interrupted else findings.status(args.fail_on)
