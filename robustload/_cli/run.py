"""`robustload run`: a program that is not edited, with all its torch DataLoaders protected."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import Any

from robustload import _platform, _run
from robustload._cli.options import count
from robustload._loader.options import NAMES, LoadOptions
from robustload._platform import program
from robustload._run import label_spec, summary
from robustload._scan.options import QUARANTINE_VARIABLE, UsageError
from robustload._scan.terminal import complain

_FLAGS = [name for name in NAMES if name != "on_fault"]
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
    "labels": "check every loader's labels against a spec, such as 'Classes(10)'",
    "value_range": "the stored values that become black and white where an image is made 8-bit",
    "equal_steps": "end a stream on all ranks with the first that runs dry or, with pad, the last",
    "fuse": "in workers, run a torchvision Compose by a faster route with the same bits",
}


def _pair(text: str) -> list[object]:
    return [_value(end.strip()) for end in text.strip("()[] ").split(",")]


def _value(text: str) -> object:
    """What a word means as an option's value. `LoadOptions` says whether that value fits."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


_KINDS: dict[str, dict[str, Any]] = {
    "quarantine_dir": {"metavar": "DIR"},
    "labels": {"metavar": "SPEC"},
    "value_range": {"metavar": "LOW HIGH", "type": _pair},
    "cache": {"metavar": "DIR", "type": _value, "nargs": "?", "const": True},
    "equal_steps": {"metavar": "pad", "type": _value, "nargs": "?", "const": True},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    parser.epilog = "The exit status is the program's."
    parser.allow_abbrev = False
    for name in _FLAGS:
        default = getattr(LoadOptions(), name)
        switch = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=f"{_HELP[name]} (default: {str(default).lower()})",
            **_KINDS.get(name, switch if isinstance(default, bool) else {"type": _value}),
        )
    parser.add_argument(
        "--check",
        metavar="N",
        type=count,
        default=0,
        help="compare each loader's first N batches with those of torch's own",
    )
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument(
        "words",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python script, or a command such as torchrun, and its arguments",
    )


def spelled_out(words: list[str]) -> list[str]:
    """The words, with each of our flags joined to its value, so that the program is not taken for
    one: in `--cache train.py`, the script is no directory."""
    done, rest = words[:1], words[1:]
    while rest and rest[0].startswith("--") and rest[0] != "--":
        flag, after = rest.pop(0), rest[0] if rest else ""
        name, taken = flag[2:].replace("-", "_"), 0
        if name == "cache":
            taken = int(not (after.endswith(".py") or after.startswith("-")))
        elif name == "equal_steps":
            taken = int(after.lower() in ("pad", "true", "false"))
        elif name == "value_range":
            taken = 1 if "," in after else 2
        elif name in (*_FLAGS, "check"):
            taken = int(not isinstance(getattr(LoadOptions, name, None), bool))
        value = ",".join(rest[:taken]) or ("true" if name in ("cache", "equal_steps") else "")
        done.append(f"{flag}={value}" if value else flag)
        del rest[: taken if value else 0]
    return done + rest


def run(args: argparse.Namespace) -> int:
    options, command = _options(args), _command(args)
    if args.check and not _platform.CAN_FORK:
        raise UsageError("--check needs Linux: it runs torch's loader in a fork of the program.")
    startup = os.path.join(os.path.dirname(_run.__file__), "startup")
    search_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path}
    if directory := options.get("quarantine_dir"):
        environment[QUARANTINE_VARIABLE] = directory  # for a RobustDataset too
    with tempfile.TemporaryDirectory(prefix="robustload-", ignore_cleanup_errors=True) as folder:
        environment[_run.VARIABLE] = json.dumps(
            {"options": options, "folder": folder, "check": args.check}
        )
        try:
            status = program.run(command, environment)
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}.") from None
        with suppress(OSError):  # the terminal may have gone, and the status must stay
            options["quarantine_dir"] = environment.get(QUARANTINE_VARIABLE) or None
            for line in summary.lines(folder, options, status):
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
            LoadOptions(**{name: label_spec.parse(value) if name == "labels" else value})
        except (TypeError, ValueError) as error:
            words = "give two numbers, the lower first" if name == "value_range" else error
            raise UsageError(f"--{name.replace('_', '-')}: {words}.") from None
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
