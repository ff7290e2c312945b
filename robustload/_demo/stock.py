"""One epoch of the demo's data through torch's own loader, in a process that may well die."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_PATIENCE = 40


def attempt(images: Path) -> list[str]:
    """What happened, as lines for the reader."""
    command = [sys.executable, "-m", __spec__.name, str(images)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, errors="replace") as run:
        try:
            printed, complaints = run.communicate(timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            _kill_with_workers(run.pid)
            return [f"It had not finished after {_PATIENCE} s, and was stopped."]
    progress = (printed.splitlines() or ["no samples"])[-1]
    if run.returncode == 0:
        return [f"It finished, with {progress}."]
    said = complaints.replace("\0", "").splitlines()  # torch ends its crash message with a NUL.
    errors = dict.fromkeys(line for line in said if line.startswith(("ERROR:", "RuntimeError:")))
    return [
        f"It stopped after {progress}, with exit status {run.returncode}:",
        *(errors or said[-1:]),
    ]


def _kill_with_workers(pid: int) -> None:
    """Under a fork server, torch's workers would outlive their program for good."""
    program = psutil.Process(pid)
    for process in (*program.children(recursive=True), program):
        with suppress(psutil.Error):
            process.kill()


def _epoch(images: Path) -> None:
    from torch.utils.data import DataLoader

    from robustload._demo.robustload_demo import Shapes

    dataset = Shapes(images)
    seen = 0
    for _, labels in DataLoader(dataset, batch_size=32, num_workers=2):
        seen += len(labels)
        print(f"{seen} of {len(dataset)} samples", flush=True)


if __name__ == "__main__":
    _epoch(Path(sys.argv[1]))
