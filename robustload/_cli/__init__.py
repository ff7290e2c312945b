"""The command line. Each command is a module with `add_arguments(parser)` and `run(args) -> int`.

Only the chosen command's module is imported, so `--help` and the commands that merely read records
never pay for torch. Exit 0: clean. 1: problems found. 2: bad usage.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from robustload import __version__
from robustload._platform import is_broken_pipe
from robustload._scan.options import UsageError
from robustload._scan.terminal import complain

_COMMANDS = {
    "demo": "train on damaged data, after showing what torch's loader makes of it",
    "scan": "check a dataset before training",
    "profile": "find where a dataset's time goes, and the settings that load it fastest",
    "run": "run a program, unedited, with all its torch DataLoaders protected",
    "report": "show what a quarantine directory holds, by cause",
    "replay": "try the file that a crash report blames with each decoder",
    "release": "take files out of quarantine",
    "doctor": "check this machine's decoders, memory and limits",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="robustload",
        description="Find out what is wrong with a dataset, before training and after.",
        epilog="Exit status 0: clean. 1: problems found. 2: bad usage.",
    )
    parser.add_argument("--version", action="version", version=f"robustload {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name == chosen:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if words[:1] == ["run"]:
        words = import_module(f"{__name__}.run").spelled_out(words)
    args = _parser(words[0] if words else None).parse_args(words)
    try:
        status: int = args.run(args)
        if sys.stdout is not None:  # a daemon may have closed it
            sys.stdout.flush()
    except UsageError as error:
        complain(f"robustload {args.command}: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not is_broken_pipe(error):
            raise
        # The reader, such as `head`, has gone; Python would fail on the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
