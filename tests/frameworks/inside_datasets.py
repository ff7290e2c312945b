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
from support.loader import Trouble, records

from robustload import DataLoader, RobustDataset

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.fixture(autouse=True)
def _no_wait_for_threads(monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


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


def from_the_hub(paths, folder):
    """A stream of Parquet shards with the images inside, as the Hub serves them."""
    rows = [{"bytes": Path(path).read_bytes(), "path": Path(path).name} for path in paths]
    whole = datasets.Dataset.from_dict({"image": rows}).cast_column("image", datasets.Image())
    files = [str(folder / f"train-{number}.parquet") for number in range(4)]
    for number, file in enumerate(files):
        whole.shard(len(files), number).to_parquet(file, batch_size=3)
    return datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=folder / "cache"
    )


async def decode_soon(row):
    return decode(row)


def decode_all(rows):
    return {"pixel_values": [decode({"image": one})["pixel_values"] for one in rows["image"]]}


def as_tensors(stream):
    return stream.rename_column("image", "pixel_values").with_format("torch")


PIPELINES = {
    "map": decoded,
    "shuffle, map": lambda s: decoded(s.shuffle(seed=0, buffer_size=10)),
    "unseeded shuffle, map": lambda s: decoded(s.shuffle(buffer_size=10)),
    "map, shuffle": lambda s: decoded(s).shuffle(seed=0, buffer_size=10),
    "batched map": lambda s: s.map(decode_all, batched=True, batch_size=5, remove_columns="image"),
    "filter, map": lambda s: decoded(s.filter(lambda row: row["image"].width)),
    "map, format": lambda s: decoded(s).with_format("torch"),
    "format": lambda s: as_tensors(s.shuffle(seed=0, buffer_size=10)),
    "async map": lambda s: s.map(decode_soon, remove_columns="image"),
    "threads decode": lambda s: decoded(s.decode(num_threads=2)),
}


def first_pixels(batch):
    pixels = batch["pixel_values"]
    return numbers(batch) if pixels.is_floating_point() else pixels[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("workers", WORKERS[:2])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_corrupt_image_costs_a_stream_that_sample_and_is_named(paths, folder, pipeline, workers):
    stream, quarantine = PIPELINES[pipeline](from_the_hub(paths, folder)), folder / "quarantine"
    loader = DataLoader(stream, 4, quarantine_dir=quarantine, **workers)
    assert sorted(flat(map(first_pixels, loader))) == sorted(set(range(COUNT)) - {CORRUPT})
    (fault,), (record,) = loader.faults, records(quarantine, "samples")
    shard = str(folder / "train-2.parquet")
    assert fault.message.startswith(f"row 2 ('018.png') of shard {shard!r}: ")
    assert (fault.action, fault.path, fault.candidates) == ("skipped", None, (shard,))
    assert "truncated" in fault.message
    assert (record["message"], records(quarantine, "entries")) == (fault.message, [])


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_guarded_stream_is_unchanged_for_torch_and_gives_its_batches(clean, folder, pipeline):
    stream = PIPELINES[pipeline](from_the_hub(clean.paths, folder))
    ours, state = list(DataLoader(stream, 4)), stream.state_dict()
    torch.testing.assert_close(ours, list(torch.utils.data.DataLoader(stream, 4)), rtol=0, atol=0)
    assert state == stream.state_dict() or "threads" in pipeline  # their timing shows in it


def test_under_another_loader_a_corrupt_image_still_raises(paths, folder):
    stream = decoded(from_the_hub(paths, folder))
    ours = iter(DataLoader(stream, 4))
    next(ours)
    with pytest.raises(OSError, match="truncated"):
        list(torch.utils.data.DataLoader(stream, 4))
    assert len(flat(map(numbers, ours))) == COUNT - 4 - 1


def test_a_folder_of_images_names_the_file(paths, folder):
    stream = datasets.load_dataset(
        "imagefolder", data_files=paths, split="train", streaming=True, cache_dir=folder / "cache"
    )
    loader = DataLoader(decoded(stream.shuffle(seed=0)), 4)
    assert len(flat(map(numbers, loader))) == COUNT - 1
    assert list(lost(loader.faults).values()) == [BOTH_LOST[CORRUPT]]


def counted(shards):
    yield from ({"n": n} for shard in shards for n in range(10 * shard, 10 * shard + 10))


@pytest.mark.parametrize("batched", [False, True])
def test_a_map_that_raises_loses_its_rows_alone_and_keeps_its_indices(batched):
    def add_index(row, index):
        if {13, 14} & set(row["n"] if batched else [row["n"]]):
            raise ValueError("unlucky")
        return {"index": index}

    stream = datasets.IterableDataset.from_generator(counted, gen_kwargs={"shards": [0, 1, 2]})
    stream = stream.map(add_index, with_indices=True, batched=batched, batch_size=8)
    loader = DataLoader(stream, None)
    assert list(loader) == [{"n": n, "index": n} for n in range(30) if n not in (13, 14)]
    assert [fault.message for fault in loader.faults] == [
        f"row {row} of shard '1': ValueError: unlucky" for row in (3, 4)
    ]


def test_a_stream_inside_the_users_own_generator_is_guarded_too(paths, folder):
    class Mine(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from map(decode, from_the_hub(paths, folder))

    loader = DataLoader(Mine(), 4)
    assert len(flat(map(numbers, loader))) == COUNT - 1
    assert loader.fault_counts == {"skipped": 1}


def test_a_stream_resumes_past_a_corrupt_image_and_counts_it_once(paths, folder):
    stream = decoded(from_the_hub(paths, folder))
    unbroken, whole, states = DataLoader(stream, 4), [], []
    for batch in unbroken:
        whole.append(numbers(batch))
        states.append(unbroken.state_dict())
    for done, losses in ((3, 1), (6, 0)):
        resumed = DataLoader(stream, 4)
        resumed.load_state_dict(states[done - 1])
        assert (list(map(numbers, resumed)), len(resumed.faults)) == (whole[done:], losses)


def test_a_bug_in_a_map_stops_the_run(clean):
    with pytest.raises(KeyError, match="max_bad"):
        list(DataLoader(pictures(clean.paths).map(lambda row: row["imgae"]), 4))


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
