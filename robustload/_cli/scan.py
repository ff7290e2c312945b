"""`robustload scan`: check a dataset before training. Nothing is ever written inside the data."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from dataclasses import fields

from robustload._cli import options, output
from robustload._scan.causes import SEVERITIES
from robustload._scan.machine import cores
from robustload._scan.options import ScanOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder of images, a CSV, an image, or module:factory")
    partner = parser.add_mutually_exclusive_group().add_argument
    partner("--masks", metavar="DIR", help="the folder of the images' masks")
    partner("--annotations", metavar="PATH", help="KITTI, YOLO or VOC files, or a COCO file")
    add("--format", choices=("kitti", "yolo", "voc", "coco"), help="that of the annotations")
    add("--root", metavar="DIR", help="the folder that a CSV's file names start from")
    add("--image-column", metavar="NAME", help="a CSV's column of file names")
    add("--label-column", metavar="NAME", action="append", help="its label column; may be repeated")
    add(
        "--quarantine-dir",
        metavar="DIR",
        default=os.environ.get(options.VARIABLE) or None,
        help="record bad files for training, and all files for the next scan "
        f"(default: ${options.VARIABLE})",
    )
    add("--fresh", action="store_true", help="read unchanged files again")
    add("--thorough", action="store_true", help="try Pillow and torchvision on every file")
    add(
        "--workers",
        metavar="N",
        type=_count,
        default=min(cores(), 32),
        help="default: one a core",
    )
    add("--ray", action="store_true", help="spread the work over a Ray cluster")
    add(
        "--timeout",
        metavar="SECONDS",
        type=options.seconds,
        default=60.0,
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
    if not text.isdecimal() or not 0 < int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1024")
    return int(text)


def run(args: argparse.Namespace) -> int:
    from robustload._scan.run import run_scan

    output.check(args)
    settings = ScanOptions(
        **{field.name: getattr(args, field.name) for field in fields(ScanOptions)}
    )
    with redirect_stdout(sys.stderr):  # a user's dataset may print, and stdout may be JSON
        findings = run_scan(args.path, settings)
    output.deliver(findings, args)
    return findings.status(args.fail_on) if findings.complete or findings.has("stopped") else 130
