"""Hugging Face datasets, map-style and streaming."""

from pathlib import Path

import datasets
import pytest
import torch
from support.frameworks import (
    BAD,
    BOTH_LOST,
    CORRUPT,
    COUNT,
    GOOD,
    Mapped,
    flat,
    lost,
    numbers,
    to_sample,
)
from support.loader import Trouble

from robustload import DataLoader, RobustDataset

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def table(paths, embedded=False):
    images = [{"bytes": Path(path).read_bytes()} if embedded else {"path": path} for path in paths]
    return datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())


def transform(rows):
    return {"pixel_values": [to_sample(image)["pixel_values"] for image in rows["image"]]}


def pictures(paths, shuffled=False):
    stream = table(paths).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=0, buffer_size=10) if shuffled else stream


def decode(row):
    return to_sample(row["image"], segfault=None)


def decoded(stream):
    return stream.map(decode, remove_columns="image")


def epochs(loader, count):
    return [[numbers(batch) for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("embedded", [False, True])
def test_a_map_style_dataset_loses_only_its_bad_rows(paths, embedded):
    loader = DataLoader(table(paths, embedded).with_transform(transform), 8, num_workers=1)
    assert flat(map(numbers, loader)) == sorted(GOOD)
    no_files = {index: (kind, None) for index, (kind, _) in BOTH_LOST.items()}
    assert lost(loader.faults) == (no_files if embedded else BOTH_LOST)


def test_a_map_style_dataset_is_protected_under_torchs_loader(paths):
    data = RobustDataset(table(paths).with_transform(transform), isolate=True)
    seen = flat(map(numbers, torch.utils.data.DataLoader(data, 8)))
    assert (len(seen), set(seen), set(lost(data.faults))) == (COUNT, GOOD, BAD)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_clean_stream_gives_torchs_batches(clean, workers):
    def run(kind):
        stream, seen = decoded(pictures(clean.paths, shuffled=True)), []
        loader = kind(stream, 4, **workers)
        for epoch in (0, 0, 1):
            stream.set_epoch(epoch)
            seen += epochs(loader, 1)
        return seen

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stream_resumes_whole_at_any_place(clean, workers, shuffled):
    def start():
        return DataLoader(decoded(pictures(clean.paths, shuffled)), 4, **workers)

    unbroken, whole, states = start(), [], {}
    for batch in unbroken:
        whole.append(numbers(batch))
        if len(whole) == 3:
            states[3] = unbroken.state_dict()
    states[0] = unbroken.state_dict()
    assert sorted(flat(whole)) == list(range(COUNT))
    for done, state in states.items():
        resumed = start()
        resumed.load_state_dict(state)
        assert epochs(resumed, 2) == [whole[done:], whole]


@pytest.mark.parametrize(
    ("fault", "workers"), [("eio", WORKERS[0]), ("eio", WORKERS[2]), ("kill", WORKERS[2])]
)
def test_a_passing_fault_behind_a_shuffle_buffer_shortens_no_epoch(clean, folder, fault, workers):
    trouble = Trouble(fault, (20,), times=1, folder=folder)

    def troubled(row):
        trouble.sample(row["image"].getpixel((0, 0))[0])
        return decode(row)

    stream = pictures(clean.paths, shuffled=True)
    loader = DataLoader(stream.map(troubled, remove_columns="image"), 4, **workers)
    assert epochs(loader, 2) == epochs(
        torch.utils.data.DataLoader(decoded(stream), 4, **workers), 2
    )
    assert [fault.action for fault in loader.faults] == ["retried"]


@pytest.mark.parametrize("workers", WORKERS[:2])
def test_a_corrupt_image_stops_a_stream_loudly(paths, workers):
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(decoded(pictures(paths, shuffled=True)), 4, **workers))


def test_an_image_that_pillow_refuses_is_rescued_in_a_stream(clean):
    damaged = Path(clean.paths[7])
    content = bytearray(damaged.read_bytes())
    content[29] ^= 1  # the header's checksum
    damaged.write_bytes(content)
    loader = DataLoader(decoded(pictures(clean.paths, shuffled=True)), 4)
    assert sorted(flat(map(numbers, loader))) == list(range(COUNT))
    assert loader.fault_counts == {"rescued": 1}


@pytest.mark.parametrize("workers", WORKERS[:2])
def test_a_stream_decoded_outside_its_generator_loses_only_the_corrupt_image(paths, workers):
    def load(row):
        return to_sample(datasets.Image().decode_example(row["image"]), segfault=None)

    loader = DataLoader(Mapped(pictures(paths, shuffled=True).decode(False), load), 4, **workers)
    assert sorted(flat(map(numbers, loader))) == sorted(set(range(COUNT)) - {CORRUPT})
    assert list(lost(loader.faults).values()) == [BOTH_LOST[CORRUPT]]
