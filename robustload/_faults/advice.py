"""What the user can do about each cause of a fault."""

import ast
import re
from contextlib import suppress

from robustload import _platform
from robustload._faults.types import Cause

_AGAIN = "Fetch or export these files again; `robustload scan` lists all of them."
_DEFAULT = "Mend the files or the code that the message names."
_ARGUMENT = re.compile(
    r"\b(?:(labels)=(?=(?:Classes|Mask|Binary|Values|Boxes)\()"
    r"|value_range=\((-?\d[\d.]*|low), (-?\d[\d.]*|high)\)|(rescue|fuse)=False)"
)
_BY_CAUSE: dict[str, str] = {
    "killed": (
        f"{_platform.KILL_REASON}: give the DataLoader fewer "
        "num_workers or a smaller batch_size or prefetch_factor, or give the job more memory."
    ),
    "hang": (
        "A lock or a thread pool (OpenCV's, for one) that is copied by fork often causes this: "
        'try DataLoader(multiprocessing_context="spawn"). If the samples are only slow, raise '
        "{sample_timeout}."
    ),
    "crash": "The stack shows the line that crashed.",
    "shape": "Resize all samples to one shape, or give the DataLoader a collate_fn that pads.",
    "channels": (
        "The samples differ only in their channels: convert each to one mode, as with Pillow's "
        '.convert("RGB") or .convert("L"), or a reader\'s mode= argument.'
    ),
    "label": "Correct the labels, or the spec: robustload.infer_labels(dataset) gives one.",
    "non-finite": "Look for a division by zero, a logarithm of zero or a blank cell.",
    "missing": "Check the dataset's root folder and its list of files.",
    "permission": "Check the permissions of the files, and of their folders.",
    "storage": "Check the drive, the mount or the server that holds the files.",
    "memory": (
        "The process is out of memory: give the DataLoader fewer num_workers or a smaller "
        f"batch_size, or look for what the dataset keeps. {_platform.MEMORY_ADVICE}"
    ).strip(),
    "descriptors": (
        "The process has too many open files: close each file that the dataset opens, or raise "
        "`ulimit -n`."
    ),
    "truncated": _AGAIN,
    "damaged": _AGAIN,
    "not-an-image": _AGAIN,
}


def for_cause(cause: Cause | str, caller: str = "DataLoader") -> str:
    """`caller` is the function or command through which the user sets the loader's options."""
    return _BY_CAUSE.get(cause, _DEFAULT).format(sample_timeout=option("sample_timeout", caller))


def is_command(caller: str) -> bool:
    return " " in caller


def faults_in_memory(caller: str) -> str:
    """Where the user finds the faults that no quarantine directory holds."""
    if is_command(caller):
        return f"{option('quarantine_dir', caller)} would keep a record"
    return "see .faults" + (" of what install() returned" if caller.endswith("install") else "")


def for_system_error(text: str) -> str:
    """For a worker that could not start, where its error is the system's word for no memory."""
    return _platform.MEMORY_ADVICE if _platform.system_cause(text) == "memory" else ""


def option(name: str, caller: str, value: object = ...) -> str:
    """How the user sets an option: `DataLoader(max_bad=...)`, or `robustload run --max-bad`."""
    if is_command(caller):
        flag = f"{caller} --{name.replace('_', '-')}"
        return f"`{flag}`" if value is ... else f"`{flag} {str(value).lower()}`"
    return f"{caller}({name}={'...' if value is ... else repr(value)})".replace("'", '"')


def with_flags(message: str) -> str:
    """For a command: the message with a flag in place of each argument that it advises. The readers
    and the label specs that word such messages do not know how they were called."""
    if (found := _ARGUMENT.search(message)) is None:
        return message
    rest = message[found.end() :]
    if not found[1]:
        flag = f"`--no-{found[4]}`" if found[4] else f"`--value-range {found[2]} {found[3]}`"
    elif spec := _call_at_start(rest):
        flag, rest = f"`--labels {_platform.quote(spec)}`", rest[len(spec) :]
    else:
        flag = found[0]
    return message[: found.start()] + flag + with_flags(rest)


def _call_at_start(text: str) -> str:
    for bracket in re.finditer(r"\)(?!, \()", text.partition("\n")[0]):
        with suppress(SyntaxError, ValueError):
            ast.parse(call := text[: bracket.end()], mode="eval")
            return call
    return ""
