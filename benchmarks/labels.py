"""What checking labels costs: `Classes` on tiny samples, and `Mask` on one 512×512 mask.

Checking a whole batch of small labels at once is 2.6 to 4.9× as fast as checking each alone.
"""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
from _timing import alternate, speedup, table
from PIL import Image

import robustload
from robustload import Classes, Mask
from robustload._faults import trace

SIDE = 512


class Tiny(torch.utils.data.Dataset):
    def __init__(self, labels):
        self.inputs = torch.randn(len(labels), 16)
        self.labels = labels

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class Silent:
    """Stands in for the loader, so that repairs are not logged."""

    def note(self, *repair):
        pass


def drain(loader):
    for _ in loader:
        pass


def classes_rows(rounds):
    ids = torch.randint(10, (6400,))
    names = list("abcdefghij")
    cases = {
        "Python ints": (ids.tolist(), Classes(10)),
        "0-d tensors": (ids, Classes(10)),
        "numpy ints": (ids.numpy(), Classes(10)),
        "ints from 1, mapped": ((ids + 1).tolist(), Classes(range(1, 11))),
        "0-d tensors from 1, mapped": (ids + 1, Classes(range(1, 11))),
        "names, mapped": ([names[id_] for id_ in ids], Classes(names)),
    }
    for name, (labels, spec) in cases.items():
        # Names do not collate to a tensor, so the rival is given ints in their place.
        plain = labels if spec == Classes(10) or torch.is_tensor(labels) else ids.tolist()
        loaders = {
            "checked": robustload.DataLoader(Tiny(labels), batch_size=32, labels=spec),
            "unchecked": robustload.DataLoader(Tiny(plain), batch_size=32),
        }
        seconds = alternate({k: partial(drain, v) for k, v in loaders.items()}, rounds)
        rates = [f"{len(ids) / statistics.median(seconds[k]):,.0f}" for k in reversed(loaders)]
        yield name, *rates, speedup(seconds["checked"], seconds["unchecked"])


def mask_rows(rounds):
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(16, size=(16, 16), dtype=np.uint8))
    ids = np.array(coarse.resize((SIDE, SIDE), Image.Resampling.NEAREST).rotate(20))
    noise = random.integers(16, size=(SIDE, SIDE), dtype=np.uint8)
    binary = (ids > 7).astype(np.uint8) * 255
    ringing = np.clip(binary + random.normal(0, 4, binary.shape), 0, 255).astype(np.uint8)
    palette = random.integers(256, size=(16, 3), dtype=np.uint8)
    void = np.where(ids == 15, 255, ids)
    cases = {
        "uint8 ids": (ids, Mask(16)),
        "int64 ids": (torch.from_numpy(ids).long(), Mask(16)),
        "uint8 ids with void": (void, Mask(15, ignore_index=255)),
        "int64 ids with void": (torch.from_numpy(void).long(), Mask(15, ignore_index=255)),
        "0 and 255, PIL image": (Image.fromarray(binary), Mask([0, 255])),
        "random pixels, mapped": (noise, Mask(range(15, -1, -1))),
        "float32 from ToTensor": (torch.from_numpy(ids)[None] / 255, Mask(16, scale=255)),
        "float64 divided by 15": (ids / 15, Mask(16, scale=15)),
        "0 and 255 with noise": (ringing, Mask([0, 255], tolerance=85)),
        "RGB colours": (palette[ids], Mask(palette)),
    }
    trace.current.context = Silent()
    for name, (mask, spec) in cases.items():
        rivals = {"spec": partial(spec, mask), "unique": partial(np.unique, np.asarray(mask))}
        seconds = alternate(rivals, rounds)
        times = [f"{1000 * statistics.median(seconds[k]):.2f}" for k in rivals]
        yield name, *times, speedup(seconds["spec"], seconds["unique"])
    trace.current.context = None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    header = ["512×512 mask", "`Mask`, ms", "`np.unique` alone, ms", "speed-up"]
    print(table(header, mask_rows(rounds)), end="\n\n")
    header = ["labels of tiny samples", "samples/s", "with `Classes`", "throughput kept"]
    print(table(header, classes_rows(rounds)))


if __name__ == "__main__":
    main()
