"""Real image files with real faults, and a way to run tests in a process of their own.

Frameworks patch torch, start threads and keep global state. So their tests, `inside_*.py`, run in
a second pytest, which torchrun may start once for each rank.
"""

import ctypes
import os
import site
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from support.loader import records

RANKS = int(os.environ.get("WORLD_SIZE", "1"))
RANK = int(os.environ.get("RANK", "0"))
COUNT, SEGFAULT, CORRUPT = 32, 5, 18
BAD = {SEGFAULT, CORRUPT}
GOOD = set(range(COUNT)) - BAD
BOTH_LOST = {SEGFAULT: ("crash", "005.png"), CORRUPT: ("error", "018.png")}

one_process = pytest.mark.skipif(RANKS > 1, reason="covered with one process")


def write_pictures(folder, count=COUNT, corrupt=(CORRUPT,)):
    """Each picture's first pixel holds its number. The corrupt ones end in their pixel data."""
    folder.mkdir(parents=True)
    paths = [folder / f"{number:03}.png" for number in range(count)]
    for number, path in enumerate(paths):
        pixels = np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)
        pixels[0, 0] = number
        Image.fromarray(pixels).save(path)
        if number in corrupt:
            path.write_bytes(path.read_bytes()[:300])
    return [str(path) for path in paths]


def to_sample(image, segfault=SEGFAULT):
    pixels = torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)
    number = int(pixels[0, 0, 0])
    if number == segfault:
        ctypes.string_at(0)
    return {"pixel_values": pixels / 255, "labels": number % 2}


class Pictures(Dataset):
    """A user's dataset, which augments and does not say where its files are."""

    def __init__(self, paths, segfault=SEGFAULT):
        self.paths, self.segfault = paths, segfault

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            sample = to_sample(image, self.segfault)
        sample["pixel_values"][0, 1, 0] = torch.rand(())
        return sample


class Stream(IterableDataset):
    """Its iterator is no generator, so it can go on after an exception."""

    def __init__(self, pictures):
        self.pictures = pictures

    def __iter__(self):
        return map(self.pictures.__getitem__, range(len(self.pictures)))


class Mapped(IterableDataset):
    """A wrapper that decodes outside the stream's generator, so it goes on after an exception."""

    def __init__(self, stream, load):
        self.stream, self.load = stream, load

    def __iter__(self):
        return map(self.load, self.stream)


def numbers(batch):
    return (batch["pixel_values"][:, 0, 0, 0] * 255).round().int().tolist()


def with_noise(batch):
    """What tells one batch from another: its pictures and their augmentations."""
    return numbers(batch), batch["pixel_values"][:, 0, 1, 0].tolist()


def flat(lists):
    return [item for one in lists for item in one]


def from_all_ranks(value):
    if RANKS == 1:
        return [value]
    values = [None] * RANKS
    torch.distributed.all_gather_object(values, value)
    return values


def lost(faults):
    """The kind of fault and the file, by index, for the samples that were lost."""
    gone = [fault for fault in faults if fault.action in ("replaced", "skipped")]
    return {fault.index: (fault.kind, _only_file(fault)) for fault in gone}


def _only_file(fault):
    files = [fault.path] if fault.path else fault.candidates
    return Path(files[0]).name if len(files) == 1 else None


def on_record(quarantine):
    """The entries for files, and the records of samples whose file is not known."""
    return records(quarantine, "entries") + records(quarantine, "samples")


def lost_on_any_rank(faults):
    return lost(flat(from_all_ranks(faults)))


def train(loader, model):
    """The numbers in each batch. Under DistributedDataParallel each step waits for all ranks."""
    seen = []
    for batch in loader:
        loss_of(model, batch).backward()
        seen.append(numbers(batch))
    return seen


def tiny_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["pixel_values"]), batch["labels"])


def offline(folder):
    """An environment in which no framework reaches past the loopback interface."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    # Without this file Ray asks the clouds' metadata services, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HOME": str(home / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_ALBUMENTATIONS_UPDATE": "1",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(home),
        "YOLO_OFFLINE": "true",
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on 127.0.0.1
    }


def torchrun(ranks):
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
    ]


def start(folder, *arguments, ranks=1, under=()):
    """Start Python in `folder`, under torchrun for several ranks. `under` is a launcher for it."""
    environment = offline(folder) | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *(torchrun(ranks) if ranks > 1 else ()), *map(str, arguments)]
    with (folder / "output.log").open("w") as output:
        return psutil.Popen(
            [*under, *command], cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT
        )


def run(folder, *arguments, **options):
    """The status and the output of what `start` starts."""
    return finish(folder, start(folder, *arguments, **options))


def finish(folder, process):
    try:
        status = process.wait(280)
    except psutil.TimeoutExpired:
        status = "hung"
        for one in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
    return status, (folder / "output.log").read_text(errors="replace")


def written_pictures():
    """For a program that `run_unedited` starts: its files."""
    return sorted(map(str, Path("pictures").iterdir()))


def report(seen):
    """For the same: the numbers of the pictures that this process has trained on."""
    Path(f"seen-{os.getpid()}").write_text(" ".join(map(str, seen)))


def run_unedited(folder, *program):
    """Check that a shuffled epoch under `robustload run` has every good picture, and no other."""
    write_pictures(folder / "pictures")
    status, output = run(folder, "-m", "robustload", "run", "--quarantine-dir", "q", *program)
    assert status == 0, output
    seen = [int(word) for file in folder.glob("seen-*") for word in file.read_text().split()]
    assert (len(seen), set(seen)) == (COUNT, GOOD)
    summary = output[output.index("robustload run: ") :]
    assert " replaced" in summary.splitlines()[0]
    assert all(f"  sample {index}" in summary for index in BAD), summary
    assert not any(words in output for words in ("plain torch", "left alone", "set_epoch"))
