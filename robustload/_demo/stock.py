"""One epoch of the demo's data through torch's own loader, in a process that may well die."""

import subprocess
import sys
from contextlib import suppress

import psutil

_PATIENCE = 40


def attempt(script: str) -> list[str]:
    """What happened to the script, as lines for the reader."""
    command, pipe = [sys.executable, script], subprocess.PIPE
    with psutil.Popen(command, stdout=pipe, stderr=pipe, text=True, errors="replace") as run:
        try:
            printed, complaints = run.communicate(timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            # Under a fork server, torch's workers would outlive their program for good.
            for process in (*run.children(recursive=True), run):
                with suppress(psutil.Error):
                    process.kill()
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
