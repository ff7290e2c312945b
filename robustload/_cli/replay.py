"""`robustload replay`: which decoders crash on a blamed file, which refuse it and which read it."""

import argparse
import os
from pathlib import Path

from robustload._cli import options
from robustload._faults import crash_report, store
from robustload._faults.types import DecodeError
from robustload._scan.options import UsageError
from robustload._scan.readers import trial
from robustload._scan.stored import user_line
from robustload._scan.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", metavar="REPORT", help="a crash report or a quarantine entry, or the image itself"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=options.seconds,
        default=30.0,
        help="time after which a decoder counts as hung (default: 30)",
    )


def run(args: argparse.Namespace) -> int:
    from robustload._images import chain, sniff, source
    from robustload._scan.readers.stock import READERS

    path = _blamed(Path(args.report))
    try:
        format = sniff.identify(source.load(path, 0)[0])
        ours = chain.decoders_for(path)
    except DecodeError as error:
        say(f"robustload refuses it before any decoder sees it: {error}")
        ours = []
    except OSError as error:
        raise UsageError(f"cannot open {path}: {error.strerror}.") from None
    theirs = [reader.name for reader in READERS if format is None or reader.suits(format)]
    found = trial.try_all({name: [path] for name in (*theirs, *ours)}, args.timeout)
    verdicts = {name: verdict for name, (verdict,) in found.items()}
    for title, names in {"Stock readers": theirs, "robustload's decoders": ours}.items():
        if names:
            say("", title)
        for name in names:
            say(f"  {name:<16}{verdicts[name].result:<9}{verdicts[name].detail}")
    deadly = [name for name in verdicts if verdicts[name].result in ("crashes", "hangs")]
    readable = any(verdicts[name].result == "reads" for name in ours)
    say("", _conclusion(deadly, readable))
    return int(bool(deadly) or not readable)


def _blamed(file: Path) -> str:
    """The file that a record names, after a few lines on what the record says."""
    if file.is_dir():
        raise UsageError(
            f"{file} is a folder. Name one report in it: `robustload report` lists them."
        )
    if file.suffix != ".json" and file.is_file():
        return str(file.absolute())
    try:
        record = store.read_record(file, crash_report.FORMAT)
    except store.UnreadableRecord as error:
        raise UsageError(f"cannot use {file}: {error}.") from None
    path = record.get("path")
    say(*f"{path or 'No known file'}: {record.get('message', '')}".split("\n")[:1])
    if line := user_line(str(record.get("traceback")), file):
        say(f"  at {line}")
    if not isinstance(path, str):
        raise UsageError(
            f"{file} blames no file, so there is none to try. Give the dataset a "
            "sample_path(index) method, and later reports will name one."
        )
    if not os.path.isfile(path):
        raise UsageError(
            f"there is no file {path} here; the record is from {record.get('host')}. Copy the "
            "file, and name the copy in place of the report."
        )
    return path


def _conclusion(deadly: list[str], readable: bool) -> str:
    if not readable:
        return "robustload cannot read this file. Copy, download or export it again."
    if deadly:
        return f"Keep this file away from {', '.join(deadly)}: robustload.read_image reads it."
    return (
        "No decoder crashes on this file. If it has not changed since, the cause lies elsewhere: "
        "in a transform, in the memory, or in damage that an earlier sample did."
    )
