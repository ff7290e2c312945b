"""`robustload run`: a program that is not edited, with all its torch DataLoaders protected."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import Any

from robustload import _run
from robustload._loader.options import NAMES, LoadOptions
from robustload._platform import program
from robustload._run import tally
from robustload._scan.options import QUARANTINE_VARIABLE, UsageError
from robustload._scan.terminal import complain

_FLAGS = [name for name in NAMES if name not in ("labels", "on_fault", "value_range")]
"""The loader's options, without those that take a Python object."""
_FOLDERS = ("quarantine_dir", "cache")
_WORDS = {"none": None, "true": True, "false": False}
_HELP = {
    "quarantine_dir": "where to keep a record of each bad file and crash",
    "on_error": "what a lost sample leads to: auto, replace, skip or raise",
    "retries": "further tries after a fault that may pass",
    "max_bad": "the share (0.05) or number (20) of samples that an epoch may lose, or none",
    "sample_timeout": "seconds without progress after which a worker counts as hung, or none",
    "isolate": "with num_workers=0, load in a child process, so that crashes are survived",
    "rescue": "try a failed image read again with the fallback decoders",
    "device": "deliver batches on this device",
    "check_finite": "count a sample with NaN or infinity as a fault",
    "max_worker_memory": "bytes past which a worker is replaced, auto, or none",
    "cache": "keep decoded images in memory, or in this directory",
    "cache_bytes": "the most that the cache may hold",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    parser.epilog = "The exit status is the program's."
    parser.allow_abbrev = False
    for name in _FLAGS:
        default = getattr(LoadOptions(), name)
        kind: dict[str, Any] = {"type": str if name == "quarantine_dir" else _value}
        if name == "cache":
            kind |= {"nargs": "?", "const": True, "metavar": "DIR"}
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=f"{_HELP.get(name, 'as for DataLoader')} (default: {str(default).lower()})",
            **({"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else kind),
        )
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument(
        "words",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python script, or a command such as torchrun, and its arguments",
    )


def with_bare_cache(words: list[str]) -> list[str]:
    """In `--cache train.py`, the script is no directory."""
    script = next((at for at, word in enumerate(words) if word.endswith(".py") or word == "-m"), 0)
    if script and words[script - 1] == "--cache":
        return [*words[: script - 1], "--cache=true", *words[script:]]
    return words


def _value(text: str) -> object:
    """What a word means as an option's value. `LoadOptions` says whether that value fits."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


def run(args: argparse.Namespace) -> int:
    options, command = _options(args), _command(args)
    startup = os.path.join(os.path.dirname(_run.__file__), "startup")
    search_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path}
    if directory := options.get("quarantine_dir"):
        environment[QUARANTINE_VARIABLE] = directory  # for a RobustDataset too
    with tempfile.TemporaryDirectory(prefix="robustload-", ignore_cleanup_errors=True) as folder:
        environment[_run.VARIABLE] = json.dumps({"options": options, "folder": folder})
        try:
            status = program.run(command, environment)
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}.") from None
        with suppress(OSError):  # the terminal may have gone, and the status must stay
            for line in tally.summary(folder, environment.get(QUARANTINE_VARIABLE) or None):
                complain(line)
    return program.end_like(status)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _FLAGS if hasattr(args, name)}
    cache = options.get("cache")
    if isinstance(cache, str) and not os.path.exists(cache) and _on_path(cache):
        raise UsageError(
            f"--cache takes the command {cache} for its directory. For a cache in memory, write "
            f"--cache=true {cache}. For such a directory, write --cache ./{cache}."
        )
    for name in _FOLDERS:  # the program may change its working directory
        if options.get(name) and isinstance(options[name], str):
            options[name] = os.path.abspath(os.path.expanduser(options[name]))
    for name, value in options.items():
        try:
            LoadOptions(**{name: value})
        except (TypeError, ValueError) as error:
            raise UsageError(f"--{name.replace('_', '-')}: {error}.") from None
    return options


def _command(args: argparse.Namespace) -> list[str]:
    if args.m:  # argparse gives a later `--`, and what follows that, to the positional
        return [sys.executable, "-m", *args.m, *args.words]
    words: list[str] = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UsageError("name a script to run, or -m and a module.")
    found = None if words[0].endswith(".py") else _on_path(words[0])
    if found is not None:
        return [found, *words[1:]]
    if not os.path.exists(words[0]):
        raise UsageError(f"{words[0]} is neither a file nor a command.")
    return [sys.executable, *words]


def _on_path(name: str) -> str | None:
    """An executable, which is also looked for beside this Python: its environment may not be the
    active one."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))
