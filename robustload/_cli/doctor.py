"""`robustload doctor`: what this machine offers a loader, and what to do about what it lacks."""

import argparse
import json
import multiprocessing
import shutil
from collections.abc import Iterator
from typing import Any

import psutil

from robustload import _fuse, _platform
from robustload._faults import advice, classify, crash_report
from robustload._scan.results import FORMAT
from robustload._scan.terminal import say

_GB = 2**30
_ROOM_FOR_WORKERS = 4 * _GB
_FAILURES = ("crashes", "hangs", "misreads")
_COMMON = ("JPEG", "PNG", "16-bit PNG", "TIFF", "LZW TIFF", "WEBP", "GIF", "BMP")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(args: argparse.Namespace) -> int:
    from robustload._scan.readers.formats import examine

    facts = {
        "format": FORMAT,
        "command": "doctor",
        "versions": crash_report.versions(),
        **examine(),
        "limits": _limits(),
        "torch": _torch(),
    }
    facts["fuse"] = None if facts["torch"]["error"] else _fuse.describe()
    advice = [{"problem": problem, "text": text} for problem, text in advise(facts)]
    if args.json:
        print(json.dumps({**facts, "advice": advice}, indent=2))
    else:
        say(*_text(facts), "", "Advice" if advice else "Nothing needs attention.")
        say(*(f"  {'PROBLEM: ' * bool(line['problem'])}{line['text']}" for line in advice))
    return int(any(line["problem"] for line in advice))


def _limits() -> dict[str, Any]:
    memory = psutil.virtual_memory()
    method = multiprocessing.get_start_method(allow_none=True)
    return {
        "cores": _platform.cores(),
        "memory": memory.total,
        "memory_available": memory.available,
        **_platform.limits()._asdict(),
        **_platform.machine()._asdict(),
        "start_method": method or multiprocessing.get_all_start_methods()[0],
    }


def _torch() -> dict[str, Any]:
    try:
        import torch

        cuda: Any = torch.cuda
        gpus = [cuda.get_device_name(number) for number in range(cuda.device_count())]
        return {"error": None, "cuda": torch.version.cuda, "gpus": gpus}
    except Exception as error:
        return {"error": classify.describe(error), "cuda": None, "gpus": []}


def advise(facts: dict[str, Any]) -> Iterator[tuple[bool, str]]:
    """Whether it is a problem, and the advice."""
    limits, torch = facts["limits"], facts["torch"]
    if torch["error"]:
        yield True, f"torch does not work ({torch['error']}). Install it again."
    elif not torch["gpus"] and not torch["cuda"] and shutil.which("nvidia-smi"):
        yield False, "There is an NVIDIA driver, but this torch has no CUDA. Install a CUDA build."
    if lacking := [format for format in facts["unread"] if format != "HEIC"]:
        fix = "pip install --force-reinstall pillow imagecodecs simplejpeg tifffile"
        common = not set(_COMMON).isdisjoint(lacking)
        yield common, f"No decoder was shown to read {', '.join(lacking)}. Try `{fix}`."
    if "HEIC" in facts["unread"]:
        yield False, "For HEIC photos, `pip install 'robustload[heic]'`."
    for name, found in facts["decoders"].items():
        if broken := [format for result in _FAILURES for format in found.get(result, ())]:
            yield True, f"{name} fails on a sound {', '.join(broken)}. Install it again."
    if (free := limits["dev_shm_free"]) is not None and free < _GB:
        small = f"/dev/shm has {_size(free)} free"
        if limits["memfd"]:
            yield False, f"{small}. robustload does not need it, but torch's loader and NCCL do."
        else:
            yield True, f"{small}, and there is no memfd. Enlarge it (Docker: --shm-size=8g)."
    if (free := limits["commit_free"]) is not None and free < _ROOM_FOR_WORKERS:
        left = f"Only {_size(free)} of memory and paging file can still be had"
        yield free < _GB, f"{left}. {_platform.MEMORY_ADVICE}"
    if (files := limits["open_files"]) is not None and files < 1024:
        yield files < 128, f"Only {files} files may be open. Raise that with `ulimit -n 4096`."
    if kills := limits["cgroup_oom_kills"]:
        fix = advice.for_cause("killed")
        yield False, f"{kills} process(es) in this cgroup were killed for memory. {fix}"
    if min(limits["memory_available"], limits["cgroup_limit"] or _GB) < _GB:
        yield False, "Less than 1 GB of memory is free. Use few workers and small batches."
    if (quota := limits["cgroup_cores"]) is not None and quota < limits["cores"]:
        yield False, f"The cgroup allows {quota:g} cores, so keep num_workers near that number."
    if limits["start_method"] != "fork":
        needs = 'the dataset must be picklable, and the script needs `if __name__ == "__main__":`'
        yield False, f"Workers start by {limits['start_method']}: {needs}."


def _size(count: int | None) -> str:
    if count is None:
        return "none"
    return f"{count / _GB:.1f} GB" if count >= _GB else f"{count // 2**20} MB"


def _shared_memory(limits: dict[str, Any]) -> str:
    if limits["commit_free"] is not None:
        return f"{_size(limits['commit_free'])} free in memory and the paging file"
    if limits["dev_shm_free"] is None and not limits["memfd"]:
        return "POSIX shared memory"
    memfd = "works" if limits["memfd"] else "is missing"
    return f"{_size(limits['dev_shm_free'])} free in /dev/shm; memfd {memfd}"


def _text(facts: dict[str, Any]) -> Iterator[str]:
    limits, torch = facts["limits"], facts["torch"]

    def formats(found: dict[str, list[str]]) -> str:
        if found.keys() <= {"absent"}:
            return "not installed"
        return "; ".join(f"{result} {', '.join(names)}" for result, names in found.items())

    sections = {
        "Versions": facts["versions"],
        "robustload's decoders": {name: formats(f) for name, f in facts["decoders"].items()},
        "Stock readers": {name: formats(f) for name, f in facts["stock_readers"].items()},
        "Transforms": {"in workers": facts["fuse"] or "torch does not work"},
        "Machine": {
            "cores": f"{limits['cores']} (cgroup limit: {limits['cgroup_cores'] or 'none'})",
            "memory": f"{_size(limits['memory_available'])} free of {_size(limits['memory'])} "
            f"(cgroup limit: {_size(limits['cgroup_limit'])})",
            "shared memory": _shared_memory(limits),
            "open files": f"{limits['open_files'] or 'no limit'} "
            f"(hard limit: {limits['open_files_hard'] or 'none'})",
            "start method": limits["start_method"],
            "GPU": f"{', '.join(torch['gpus']) or 'none'} (CUDA: {torch['cuda'] or 'none'})",
        },
    }
    for number, (title, rows) in enumerate(sections.items()):
        yield from [""] * bool(number) + [title]
        yield from (f"  {name:<24}{value}" for name, value in rows.items())
