"""`robustload scan`: check a dataset before training. Nothing is ever written inside the data."""

import argparse
import os
import re
import sys
from contextlib import redirect_stdout
from importlib import import_module

from robustload._cli import options, output
from robustload._cli.causes import SEVERITIES
from robustload._cli.outcome import Outcome
from robustload._cli.terminal import UsageError
from robustload._faults.types import LoadError

_FACTORY = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_TABLES = (".csv", ".tsv", ".txt")
_BELONGS_TO = {
    "masks": "a folder",
    "annotations": "a folder",
    "root": "a table",
    "image_column": "a table",
    "label_column": "a table",
}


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
        default=min(options.cores(), 32),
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
    from robustload._cli.scan.survey import Survey

    module, paths = _choose(args)
    output.check(args)
    if args.quarantine_dir is not None:
        args.quarantine_dir = _absolute(args.quarantine_dir)
    outcome = Outcome("scan", paths[0])
    survey = Survey(outcome, args)
    try:
        with redirect_stdout(sys.stderr):  # a user's dataset may print, and stdout may be JSON
            import_module(f"{__name__}.{module}").scan(survey, *paths)
    except KeyboardInterrupt:
        outcome.complete = False
    except LoadError as error:
        outcome.complete = False
        outcome.add("stopped", None, str(error))
    survey.conclude()
    output.deliver(outcome, args)
    return outcome.status(args.fail_on) if outcome.complete or survey.has("stopped") else 130


def _choose(args: argparse.Namespace) -> tuple[str, list[str]]:
    """The module that scans this kind of source, and its paths."""
    path = _absolute(args.path)
    if os.path.isdir(path):
        kind, module = (
            "a folder",
            "masks" if args.masks else "boxes" if args.annotations else "tree",
        )
    elif os.path.isfile(path):
        kind, module = ("a table", "table") if path.lower().endswith(_TABLES) else ("", "tree")
    elif _FACTORY.fullmatch(args.path):
        kind, module, path = "", "own", args.path
    else:
        raise UsageError(f"there is no folder or file {args.path}, and it is no module:factory.")
    for name, owner in _BELONGS_TO.items():
        if getattr(args, name) is not None and kind != owner:
            raise UsageError(f"--{name.replace('_', '-')} goes with {owner} as PATH.")
    if args.format and not args.annotations:
        raise UsageError("--format goes with --annotations.")
    if (partner := args.masks or args.annotations) is None:
        return module, [path]
    if not (os.path.isdir if args.masks else os.path.exists)(_absolute(partner)):
        raise UsageError(f"there is no {'folder' if args.masks else 'folder or file'} {partner}.")
    return module, [path, _absolute(partner)]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
