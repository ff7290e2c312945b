"""Train a small model on damaged data, after showing what torch's loader makes of it."""

import argparse
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from robustload._demo.stock import attempt
from robustload._faults.types import Fault
from robustload._platform import crash_quietly, quote
from robustload._scan.listening import captured_log
from robustload._scan.options import UsageError

_EPOCHS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        help="a new or empty folder for the images and the quarantine (default: a temporary one)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        folder = (args.directory or Path(tempfile.mkdtemp(prefix="robustload-demo-"))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise OSError(f"{str(folder)!r} is not empty")
    except OSError as error:
        raise UsageError(f"{error}. Name a new or empty folder, or none.") from None
    images, quarantine = folder / "images", folder / "quarantine"
    crash_quietly()

    print(f"1. Writing a dataset to {images}", flush=True)
    from robustload import DataLoader
    from robustload._demo import data as demo_data

    demo_data.write_images(images)
    code = demo_data.write_dataset_code(folder)
    dataset = code.Shapes(images)
    _say(
        f"{len(dataset)} 16-bit PNGs in {len(demo_data.CLASSES)} classes, "
        "which the Dataset reads with torchvision.io.read_image.",
        f"{demo_data.BAD_CHECKSUM} has all its pixels, but a wrong checksum.",
        f"{demo_data.TRUNCATED} is cut off halfway.",
    )

    print("\n2. from torch.utils.data import DataLoader", flush=True)
    _say(*attempt(str(code.__file__)))

    print("\n3. from robustload import DataLoader", flush=True)
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=2, quarantine_dir=quarantine)
    with captured_log():  # The faults are shown below.
        _train(loader, code.SIDE, len(demo_data.CLASSES))

    print("\n4. What happened to the damaged files")
    _say(*_account(loader.faults, images))
    _say("", f"To see the quarantine: robustload report {quote(str(quarantine))}")
    return 0


def _say(*lines: str) -> None:
    for line in lines:
        print(f"   {line}".rstrip(), flush=True)


def _train(loader: Any, side: int, classes: int) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is tiny, and the workers need the cores.
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(8 * (side // 4) ** 2, classes),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, _EPOCHS + 1):
        right = seen = 0
        for batch, labels in loader:
            scores = model(batch)
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(scores, labels))
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
            seen += len(labels)
        _say(f"Epoch {epoch}: {seen} samples, training accuracy {right / seen:.0%}")


def _account(faults: Iterable[Fault], images: Path) -> list[str]:
    """A few lines on each file, from its first fault of each sort."""
    verdicts = {"rescued": "Rescued", "replaced": "Quarantined, and replaced by another sample"}
    lines: dict[object, str] = {}
    for fault in faults:
        if fault.path and fault.action in verdicts:
            name = Path(fault.path).relative_to(images)
            text = f"{verdicts[fault.action]}: {name}\n{textwrap.indent(fault.message, ' ' * 5)}"
            lines.setdefault((fault.path, fault.action), text)
    reports = [f"Crash report: {file}" for file in sorted(images.parent.glob("*/crashes/*.json"))]
    return [*lines.values(), *(reports or ["No worker crashed, so there is no crash report."])]
