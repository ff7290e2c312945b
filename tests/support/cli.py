"""Small datasets with known faults, and a way to run the command line in this process."""

import contextlib
import ctypes
import io
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from robustload._cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def found(self, root):
        """The files of each cause, relative to `root`, with their messages."""
        found = defaultdict(dict)
        for finding in self.json["findings"]:
            name = (finding["path"] or "").removeprefix(f"{root}/")
            earlier = found[finding["cause"]].get(name)
            found[finding["cause"]][name] = "\n".join(filter(None, [earlier, finding["message"]]))
        return dict(found)


def run_afresh(*words):
    """In a new interpreter, which has imported nothing yet."""
    command = [sys.executable, "-m", "robustload", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return Ran(done.returncode, done.stdout, done.stderr)


def run(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
    return Ran(status, out.getvalue(), err.getvalue())


def pixels(seed, shape=(24, 32, 3), dtype=np.uint8, top=None):
    top = np.iinfo(dtype).max if top is None else top
    return np.random.default_rng(seed).integers(0, top, shape, dtype, endpoint=True)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, format, **options)
    return file.getvalue()


def turned(image):
    """A JPEG that is stored on its side."""
    exif = Image.Exif()
    exif[274] = 6
    return encoded(image, "JPEG", exif=exif)


def cut(data):
    return data[: len(data) * 3 // 4]


def bad_checksum(data):
    """A whole PNG with a wrong checksum over its pixel data."""
    return data[:-13] + bytes([data[-13] ^ 1]) + data[-12:]


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        data = encoded(content) if isinstance(content, np.ndarray) else content
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def clean_tree(root, count=6):
    return write(root, {f"{'ab'[n % 2]}/{n}.png": pixels(n) for n in range(count)})


def snapshot(root):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in root.rglob("*")}


def paste(code):
    """The first batch of the code that a scan ends with."""
    namespace = {}
    exec(code.replace("num_workers=4", "num_workers=0"), namespace)
    return next(iter(namespace["loader"]))


def segfault():
    ctypes.string_at(0)


class Troubled(torch.utils.data.Dataset):
    """Labels from 1 to 3, and one sample each that raises, crashes and has another size."""

    def __init__(self):
        print("opening")
        self.dice = random.Random(0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 5:
            raise KeyError("no such row")
        if index == 21:
            segfault()
        return torch.zeros(3, 9 if index == 30 else 8, 8), 1 + index % 3


def sound():
    return torch.utils.data.TensorDataset(torch.zeros(12, 2), torch.arange(12) % 3 * 10)


class Hopeless(Troubled):
    def __getitem__(self, index):
        raise ValueError("wrong key")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.zeros(2), number % 2) for number in range(20))


class Files(torch.utils.data.Dataset):
    """A file's name says what reading it does."""

    classes = ("a", "b")

    def __init__(self, root):
        self.paths = sorted(root.rglob("*.png"))
        self.targets = [self.classes.index(path.parent.name) for path in self.paths]

    def __len__(self):
        return len(self.paths)

    def sample_path(self, index):
        return self.paths[index]

    def __getitem__(self, index):
        from robustload import read_image

        if self.paths[index].stem == "deadly":
            ctypes.string_at(0)
        if self.paths[index].stem == "odd":
            raise ZeroDivisionError("in the transform")
        return read_image(self.paths[index]), self.targets[index]


class Pairs:
    """Each sample reads two files, and those of sample 3 hold no numbers."""

    classes, targets = ("cat", "dog"), (0, 1) * 12

    def __init__(self, root):
        files = {f"{n}.{end}": "x" if n == 3 else "1" for n in range(24) for end in "ab"}
        self.root = write(root, files)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return sum(map(int, [(self.root / f"{index}.{end}").read_text() for end in "ab"]))


class Computed:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 9:
            raise KeyError("<b>no such row</b>")
        return index


def sabotage(monkeypatch, owner, name, by_width):
    """Have a decoder crash or hang on images of certain widths. Forked workers inherit it."""
    real = getattr(owner, name)

    def decode(data, header, *rest):
        {"crash": segfault, "hang": lambda: time.sleep(60), None: int}[by_width.get(header.width)]()
        return real(data, header, *rest)

    monkeypatch.setattr(owner, name, decode)
