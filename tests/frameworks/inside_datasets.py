"""Hugging Face datasets, map-style and streaming."""

import itertools
import os
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import released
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
from support.shards import PARQUET_DAMAGE, write_parquets

from robustload import DataLoader, RobustDataset

FIXTURES = Path(__file__).parents[1] / "fixtures"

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
    loader = DataLoader(
        table(paths, embedded).with_transform(transform), 8, num_workers=1, on_error="skip"
    )
    assert flat(map(numbers, loader)) == sorted(GOOD)
    no_files = {index: (kind, None) for index, (kind, _) in BOTH_LOST.items()}
    assert lost(loader.faults) == (no_files if embedded else BOTH_LOST)


def test_a_map_style_dataset_is_protected_under_torchs_loader(paths):
    data = RobustDataset(table(paths).with_transform(transform), isolate=True, on_error="replace")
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


def rows_of(names, folder):
    options = {"split": "train", "streaming": True, "cache_dir": folder / "cache"}
    return datasets.load_dataset("parquet", data_files=names, **options)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def failing_at(*bad):
    def check(row):
        if set(bad) & set(row["id"] if isinstance(row["id"], list) else [row["id"]]):
            raise ValueError("bad")
        return row

    return check


def numbers_as(name):
    return datasets.Dataset.from_dict({name: range(30)}).to_iterable_dataset()


PAIRED = {
    "add_column": lambda s: s.add_column("place", range(30)),
    "with_indices": lambda s: s.map(lambda _, index: {"place": index}, with_indices=True),
    "axis=1": lambda s: datasets.concatenate_datasets([s, numbers_as("place")], axis=1),
}


@pytest.mark.parametrize("pairing", PAIRED)
def test_rows_keep_their_partners_after_a_loss_or_the_run_stops(pairing, folder):
    names, pair = write_parquets(folder, [10] * 3), PAIRED[pairing]
    rows = rows_of(names, folder)
    lossy = rows.map(failing_at(7), features=rows.features)
    got = [(row["id"], row["place"]) for row in DataLoader(pair(lossy), None)]
    assert got == [(number, number) for number in range(30) if number != 7]
    with pytest.raises(ValueError, match=r"(?s)row 7 of shard.*other partners"):
        list(DataLoader(pair(lossy.filter(lambda row: row["id"] % 2)), None, on_error="skip"))
    os.unlink(names[1])
    with pytest.raises(FileNotFoundError, match=r"(?s)001\.parquet.*other partners"):
        list(DataLoader(pair(rows), None, on_error="skip"))


def test_a_wrapper_that_zips_a_stream_keeps_its_pairs(folder):
    class Zipped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((row["id"], place) for row, place in zip(stream, range(30), strict=True))

    stream = rows_of(write_parquets(folder, [10] * 3), folder).map(failing_at(0, 7, 8, 29))
    loader = DataLoader(Zipped(), None)
    assert list(loader) == [[n, n] for n in range(30) if n not in (0, 7, 8, 29)]
    assert loader.fault_counts == {"skipped": 4}


def test_a_batched_function_that_mixes_rows_stops_the_run_until_a_loss_is_allowed(folder):
    def total(rows):
        return {"total": [sum(failing_at(3)(rows)["id"])] * len(rows["id"])}

    stream = rows_of(write_parquets(folder, [10]), folder).map(total, batched=True, batch_size=5)
    with pytest.raises(ValueError, match=r"(?s)row 3 of shard.*rest of the batch.*\"skip\""):
        list(DataLoader(stream, None))
    assert [row["total"] for row in DataLoader(stream, None, on_error="skip")] == [7] * 4 + [35] * 5


def test_a_batched_function_that_takes_no_single_row_loses_only_the_bad_one(folder):
    def double(rows):
        return {"twice": list(2 * np.array(failing_at(3)(rows)["id"]).squeeze())}

    stream = rows_of(write_parquets(folder, [10]), folder).map(double, batched=True, batch_size=5)
    assert [row["twice"] for row in DataLoader(stream, None)] == [0, 2, 4, *range(8, 20, 2)]


def test_a_batched_function_that_edits_its_own_data_stops_the_run(folder):
    sizes = {number: [1] for number in range(10)}

    def triple(rows):
        for number in failing_at(3)(rows)["id"]:
            sizes[number][0] *= 3
        return {"size": [sizes[number][0] for number in rows["id"]]}

    stream = rows_of(write_parquets(folder, [10]), folder).map(triple, batched=True)
    with pytest.raises(ValueError, match="may edit its data in place"):
        next(iter(DataLoader(stream, None, on_error="skip")))


def test_a_batch_that_cannot_be_copied_is_not_tried_again(folder):
    stream = rows_of(write_parquets(folder, [10]), folder).map(lambda row: {"thing": object()})
    with pytest.raises(ValueError, match="cannot be copied"):
        list(DataLoader(stream.map(failing_at(3), batched=True), None))


def test_a_further_try_of_a_batch_gets_untouched_images(clean):
    def darken(rows):
        for image in rows["image"]:
            assert image.format == "PNG"
            number = image.getpixel((0, 0))[0]
            image.putpixel((0, 0), (number + 100, 0, 0))
            failing_at(20)({"id": number})
        return {"id": [image.getpixel((0, 0))[0] - 100 for image in rows["image"]]}

    stream = pictures(clean.paths).map(darken, batched=True, remove_columns="image")
    assert ids(DataLoader(stream, 4)) == [number for number in range(COUNT) if number != 20]


@pytest.mark.parametrize(
    "last",
    [lambda s: s.batch(4), lambda s: s.with_format("arrow").map(lambda table: table).batch(4)],
)
def test_a_stream_that_makes_its_own_batches_loses_only_the_row(last, folder):
    stream = last(rows_of(write_parquets(folder, [12]), folder).map(failing_at(5))).with_format(
        None
    )
    loader = DataLoader(stream, None)
    assert flat(batch["id"] for batch in loader) == [number for number in range(12) if number != 5]
    assert loader.fault_counts == {"skipped": 1}


@pytest.mark.parametrize("batched", [False, True])
def test_the_streams_own_state_is_that_of_a_clean_run_after_a_loss(batched, folder):
    rows = rows_of(write_parquets(folder, [10] * 3), folder).shuffle(seed=0, buffer_size=4)
    order = [row["id"] for row in rows]
    lossy = rows.map(failing_at(order[2]), batched=batched, batch_size=8)
    clean = rows.map(failing_at(), batched=batched, batch_size=8)
    ours, theirs = iter(DataLoader(lossy, 4)), iter(clean)
    assert next(ours)["id"].tolist() == [next(theirs)["id"] for _ in range(5)][:2] + order[3:5]
    torch.save(lossy.state_dict(), folder / "state")
    assert torch.load(folder / "state", weights_only=True) == clean.state_dict()


def test_text_that_is_not_utf_8_costs_its_row_only_where_it_is_read(folder):
    notes = pa.array([b"caf\xe9" if n == 7 else b"tea" for n in range(20)]).view(pa.string())
    pq.write_table(pa.table({"id": range(20), "note": notes}), folder / "rows.parquet")
    rows = rows_of([str(folder / "rows.parquet")], folder)
    assert ids(DataLoader(rows.select_columns("id"), 4)) == list(range(20))
    assert ids(DataLoader(rows, 4)) == [number for number in range(20) if number != 7]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("damage", PARQUET_DAMAGE)
def test_a_damaged_parquet_file_costs_its_remaining_rows(damage, shuffled, folder, monkeypatch):
    names, (spoil, whole) = write_parquets(folder, [10] * 5), PARQUET_DAMAGE[damage]
    rows = rows_of(names, folder)
    rows = rows.shuffle(seed=0, buffer_size=8) if shuffled else rows
    spoil(names[1])
    loader = DataLoader(rows, 4)
    assert sorted(ids(loader)) == [*range(10 + whole), *range(20, 50)]
    assert loader.fault_counts == {"skipped": 10 - whole}
    assert [(fault.path, fault.candidates) for fault in loader.faults] == [(None, (names[1],))]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    rank = DataLoader(rows, 4)
    assert (len(ids(rank)), rank.fault_counts) == (50, {"replaced": 10 - whole})


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda s, step: s.shuffle(seed=0, buffer_size=8).map(step),
        lambda s, step: s.map(step).shuffle(seed=0, buffer_size=8),
        lambda s, step: s.map(
            lambda rows: [step({"id": n}) for n in rows["id"]] and rows, batched=True
        ),
    ],
)
def test_a_row_that_always_crashes_its_worker_is_lost(pipeline, folder):
    rows, trouble = rows_of(write_parquets(folder, [10] * 4), folder), Trouble("segv", (27,))
    loader = DataLoader(
        pipeline(rows, lambda row: trouble.sample(row["id"]) and row), 4, num_workers=1
    )
    assert sorted(ids(loader)) == [number for number in range(40) if number != 27]
    (lost,) = (fault for fault in loader.faults if fault.action != "retried")
    assert lost.kind == "crash" and "row 7 of shard" in lost.message


def test_a_crash_costs_no_row_of_the_same_number_in_another_shard_without_a_name():
    def generate(shards):
        yield from ({"id": number} for shard in shards for number in shard["ids"])

    shards, trouble = [{"ids": range(n, n + 10)} for n in (0, 10, 20)], Trouble("segv", (13,))
    for rows in (
        datasets.IterableDataset.from_generator(generate, None, {"shards": shards}),
        datasets.Dataset.from_dict({"id": range(30)}).to_iterable_dataset(num_shards=3),
    ):
        loader = DataLoader(rows.map(lambda row: trouble.sample(row["id"]) and row), num_workers=1)
        assert ids(loader) == [number for number in range(30) if number != 13]
        assert "row 3 of its shard" in loader.faults[-1].message


ON_TABLES = {
    "shuffle": lambda s: s.shuffle(seed=0, buffer_size=8),
    "skip and take": lambda s: s.skip(3).take(22).select_columns("id"),
    "axis=1": lambda s: datasets.concatenate_datasets([s, numbers_as("place")], axis=1),
    "map": lambda s: s.with_format("arrow").map(lambda table: table, batched=True, batch_size=7),
    "map that edits": lambda s: s.with_format("arrow").map(
        lambda table: table.drop_columns("text"), batched=True, batch_size=7
    ),
    "filter": lambda s: s.with_format("arrow").filter(
        lambda table: table["id"].to_numpy() != 0.0, batched=True, batch_size=7
    ),
}


@pytest.mark.parametrize("step", ON_TABLES)
def test_a_row_is_told_from_its_twins_after_any_step_on_tables(step, folder):
    names = [str(folder / f"{shard}.parquet") for shard in range(3)]
    for shard, name in enumerate(names):  # the rows differ only in a float
        numbers = [10.0 * shard + row for row in range(10)]
        pq.write_table(pa.table({"id": numbers, "text": ["same"] * 10}), name, row_group_size=4)
    stream = ON_TABLES[step](rows_of(names, folder)).with_format(None)
    loader = DataLoader(stream.map(failing_at(17)), None)
    assert list(loader) == [row for row in stream if row["id"] != 17]
    assert [one.message for one in loader.faults] == [
        f"row 7 of shard {names[1]!r}: ValueError: bad"
    ]


def test_no_row_is_named_after_a_function_has_sorted_its_table(folder):
    pq.write_table(pa.table({"id": range(20)}), name := str(folder / "0.parquet"))
    tables = rows_of([name], folder).with_format("arrow")
    stream = tables.map(lambda table: table.sort_by([("id", "descending")]), batched=True)
    loader = DataLoader(stream.with_format(None).map(failing_at(3)), None)
    assert len(list(loader)) == 19
    assert [one.message for one in loader.faults] == ["ValueError: bad"]


def noisy(row):
    return {"noise": torch.rand(()).item()}


def mixed(rows):
    halves = [rows.shard(2, half).shuffle(seed=half, buffer_size=4) for half in range(2)]
    return datasets.interleave_datasets(halves, [0.4, 0.6], seed=0)


RESUMED = {
    "plain": (True, lambda s: s.map(noisy)),
    "shuffled": (True, lambda s: s.shuffle(seed=0, buffer_size=8).map(failing_at(3)).map(noisy)),
    "filtered first": (True, lambda s: s.filter(lambda r: r["id"] % 3).shuffle(0, buffer_size=8)),
    "batched": (
        True,
        lambda s: s.shuffle(0, buffer_size=8).map(failing_at(3), batched=True, batch_size=7),
    ),
    "interleaved": (True, mixed),
    "repeated": (True, lambda s: s.shuffle(0, buffer_size=8).repeat(2).with_format("numpy")),
    "draws before a buffer": (False, lambda s: s.map(noisy).shuffle(0, None, 8, 1)),
}


@pytest.mark.parametrize("pipeline", RESUMED)
def test_a_resume_is_exact_and_reads_few_shards_again_where_it_can(pipeline, folder, caplog):
    def generate(shards):
        for shard in shards:
            with open(folder / "reads", "ab") as reads:
                reads.write(b".")
            yield from ({"id": number} for number in range(5 * shard, 5 * shard + 5))

    def start():
        rows = datasets.IterableDataset.from_generator(generate, None, {"shards": list(range(100))})
        return DataLoader(RESUMED[pipeline][1](rows), 10, collate_fn=repr)

    unbroken, whole, states = start(), [], []
    for batch in unbroken:
        whole.append(batch)
        states.append(unbroken.state_dict())
    done, resumed = len(whole) * 9 // 10, start()
    torch.save(states[done - 1], folder / "state")
    resumed.load_state_dict(torch.load(folder / "state", weights_only=True))
    (folder / "reads").unlink()
    assert list(resumed) == whole[done:]
    assert ((folder / "reads").stat().st_size < 70) == RESUMED[pipeline][0]
    assert "without the buffer content" not in caplog.text


def test_a_late_resume_needs_none_of_the_early_parquet_files(folder):
    names = write_parquets(folder, [10] * 30)
    rows = rows_of(names, folder).shuffle(seed=0, buffer_size=8, max_buffer_input_shards=2)
    unbroken, resumed = (DataLoader(rows, 5, num_workers=2) for _ in range(2))
    batches = iter(unbroken)
    early = ids(itertools.islice(batches, 50))[:40]
    resumed.load_state_dict(unbroken.state_dict())
    rest = ids(batches)
    for number in {number // 10 for number in early}:
        os.unlink(names[number])
    assert (ids(resumed), list(resumed.faults)) == (rest, [])


@pytest.mark.parametrize("format", [1, 2])
def test_a_state_that_a_release_saved_resumes_past_its_losses(format, folder):
    file = FIXTURES / f"pipeline-states-format-{format}.pt"
    saved = torch.load(file, weights_only=True)["datasets"]
    loader = DataLoader(released.hugging_face_stream(), 4)
    loader.load_state_dict(saved["state"])
    assert ids(loader) == saved["rest"]
