"""One epoch of the demo's data through torch's own loader, in a process that may well die."""

import subprocess
import sys
from pathlib import Path

_PATIENCE = 40


def attempt(images: Path) -> list[str]:
    """What happened, as lines for the reader."""
    command = [sys.executable, "-m", __spec__.name, str(images)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        return [f"It had not finished after {_PATIENCE} s, and was stopped."]
    progress = (done.stdout.splitlines() or ["no samples"])[-1]
    if done.returncode == 0:
        return [f"It finished, with {progress}."]
    said = done.stderr.replace("\0", "").splitlines()  # torch ends its crash message with a NUL.
    errors = dict.fromkeys(line for line in said if line.startswith(("ERROR:", "RuntimeError:")))
    return [
        f"It stopped after {progress}, with exit status {done.returncode}:",
        *(errors or said[-1:]),
    ]


def _epoch(images: Path) -> None:
    from torch.utils.data import DataLoader

    from robustload._demo.robustload_demo import Shapes

    dataset = Shapes(images)
    info = 0
    for _, labels in DataLoader(dataset, batch_size=32, num_workers=2):
        info += len(labels)
        print(f"{info} of {len(dataset)} samples", flush=True)


if __name__ == "__main__":
    _epoch(Path(sys.argv[1]))
