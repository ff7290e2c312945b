"""WebDataset over local shards."""

import gc
import io
import os
import random
import tarfile
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import pytest
import torch
import webdataset
from PIL import Image
from support import released
from support.frameworks import CORRUPT, COUNT, Mapped, flat, numbers, to_sample
from support.loader import Trouble, records
from support.ranks import on_ranks
from support.shards import TAR_DAMAGE, TAR_RECORD, write_tars

import robustload
from robustload import DataLoader, LoadError
from robustload._loader import setting

FIXTURES = Path(__file__).parents[1] / "fixtures"


def shards(paths, folder):
    names = [str(folder / f"shard-{number}.tar") for number in range(2)]
    for number, name in enumerate(names):
        with tarfile.open(name, "w") as shard:
            for path in paths[number::2]:
                shard.add(path, Path(path).name)
    return webdataset.WebDataset(names, shardshuffle=False)


def load(sample):
    return to_sample(Image.open(io.BytesIO(sample["png"])), segfault=None)


def dying_once(folder):
    trouble = Trouble("segv", (20,), times=1, folder=folder)

    def troubled(sample):
        trouble.sample(int(sample["__key__"]))
        return load(sample)

    return troubled


def test_a_worker_that_dies_costs_no_sample(clean, folder):
    loader = DataLoader(shards(clean.paths, folder).map(dying_once(folder)), 4, num_workers=2)
    stock = torch.utils.data.DataLoader(shards(clean.paths, folder).map(load), 4, num_workers=2)
    assert list(map(numbers, loader)) == list(map(numbers, stock))
    assert [(fault.kind, fault.action) for fault in loader.faults] == [("crash", "retried")]


def test_a_seeded_shuffle_is_restarted_where_it_was(clean, folder):
    data = shards(clean.paths, folder).shuffle(8, seed=0).map(dying_once(folder))
    assert sorted(flat(map(numbers, DataLoader(data, 4, num_workers=1)))) == list(range(COUNT))


def test_a_shuffle_that_cannot_be_repeated_stops_the_run_rather_than_lose_samples(clean, folder):
    data = (
        shards(clean.paths, folder)
        .shuffle(COUNT, initial=COUNT, rng=random.SystemRandom())
        .map(load)
    )
    unbroken, resumed = DataLoader(data, 4), DataLoader(data, 4)
    batches = iter(unbroken)
    for _ in range(3):
        next(batches)
    resumed.load_state_dict(unbroken.state_dict())
    with pytest.raises(LoadError, match="seed its shuffling"):
        list(resumed)


def pixels(image):
    return to_sample(image, segfault=None)["pixel_values"]


def first_pixels(batch):
    return numbers({"pixel_values": batch[0]})


def decoded(data):
    return data.decode("pil").to_tuple("png").map_tuple(pixels)


PIPELINES = {
    "unseeded shuffle, decode": lambda data: decoded(data.shuffle(8)),
    "seeded shuffle, decode": lambda data: decoded(data.shuffle(8, seed=0)),
    "decode, shuffle": lambda data: decoded(data).shuffle(8),
    "decoded from a tuple": lambda data: data.to_tuple("png").map_tuple(
        lambda png: pixels(Image.open(io.BytesIO(png)))
    ),
    "stages": lambda data: webdataset.DataPipeline(
        webdataset.SimpleShardList(data.pipeline[0].urls),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.decode("torchrgb"),
        webdataset.to_tuple("png"),
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_corrupt_image_costs_that_sample_and_is_named(paths, folder, pipeline, workers):
    data, quarantine = PIPELINES[pipeline](shards(paths, folder)), folder / "quarantine"
    loader = DataLoader(data, 4, num_workers=workers, quarantine_dir=quarantine)
    for _ in range(2):
        assert sorted(flat(map(first_pixels, loader))) == sorted(set(range(COUNT)) - {CORRUPT})
    (fault, _), (record,) = loader.faults, records(quarantine, "samples")
    shard = str(folder / "shard-0.tar")
    assert fault.message.startswith(f"key '018' of shard {shard!r}: ")
    assert "truncated" in fault.message
    assert (fault.action, fault.path, fault.candidates) == ("skipped", None, (shard,))
    assert (record["message"], records(quarantine, "entries")) == (fault.message, [])
    with pytest.raises((OSError, webdataset.autodecode.DecodingError)):
        list(torch.utils.data.DataLoader(data, 4))


@pytest.mark.parametrize("workers", [0, 2])
def test_clean_shards_give_torchs_batches(clean, folder, workers):
    data = decoded(shards(clean.paths, folder).shuffle(8, seed=0))
    data = data.map_tuple(lambda image: image + torch.rand(()))

    def batches(kind):
        torch.manual_seed(0)
        return list(kind(data, 4, num_workers=workers))

    stock = batches(torch.utils.data.DataLoader)
    torch.testing.assert_close(batches(DataLoader), stock, rtol=0, atol=0)


def test_an_image_that_pillow_refuses_is_rescued_behind_an_unseeded_shuffle(clean, folder):
    content = bytearray(Path(clean.paths[7]).read_bytes())
    content[29] ^= 1  # the header's checksum
    Path(clean.paths[7]).write_bytes(content)
    loader = DataLoader(decoded(shards(clean.paths, folder).shuffle(8)), 4)
    assert sorted(flat(map(first_pixels, loader))) == list(range(COUNT))
    assert [(one.action, one.message[:9]) for one in loader.faults] == [("rescued", "key '007'")]


def test_a_stage_that_changes_its_sample_is_tried_again_on_the_unchanged_one(clean, folder):
    trouble = Trouble("eio", (20,), times=1, folder=folder)

    def in_place(sample):
        sample["png"] = load(sample)["pixel_values"]
        trouble.sample(int(sample["__key__"]))
        return sample

    loader = DataLoader(shards(clean.paths, folder).shuffle(8).map(in_place).to_tuple("png"), 4)
    assert sorted(flat(map(first_pixels, loader))) == list(range(COUNT))
    assert loader.fault_counts == {"retried": 1}


def test_a_sample_that_the_users_handler_drops_is_counted_and_spends_no_budget(paths, folder):
    data = shards(paths, folder).decode("torchrgb", handler=webdataset.ignore_and_continue)
    loader = DataLoader(data.to_tuple("png"), 4, max_bad=0)
    assert len(flat(map(first_pixels, loader))) == COUNT - 1
    assert [(one.action, one.message[:9]) for one in loader.faults] == [("skipped", "key '018'")]


def test_raise_mode_stops_at_the_corrupt_image_and_names_it(paths, folder):
    loader = DataLoader(shards(paths, folder).shuffle(8).map(load), 4, on_error="raise")
    with pytest.raises(OSError, match=r"(?s)truncated.*key '018' of shard"):
        list(loader)


def test_a_bug_stops_an_endless_pipeline(clean, folder):
    data = shards(clean.paths, folder).repeat().map(lambda sample: sample["jpg"])
    with pytest.raises(KeyError, match="max_bad"):
        list(DataLoader(data, 4, quarantine_dir=folder / "quarantine"))
    assert len(records(folder / "quarantine", "samples")) == 10  # what the budget allowed


def test_a_stage_that_gets_whole_batches_loses_none(paths, folder):
    data = shards(paths, folder).listed(4).map(lambda samples: list(map(load, samples)))
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(data, None))


def test_the_budget_counts_the_samples_of_a_pipeline_that_batches_itself():
    def check(number):
        if number % 200 == 199:
            raise ValueError("bad")
        return (number,)

    data = webdataset.DataPipeline(
        lambda: range(4000), webdataset.map(check), webdataset.batched(64)
    )
    loader = DataLoader(data, None)
    assert sum(len(batch[0]) for batch in loader) == 3980


def test_a_token_in_a_shards_address_stays_out_of_the_fault():
    address = "pipe:curl -s https://me:secret@host/a.tar?token=secret -H 'Authorization: secret'"
    samples = [{"__key__": key, "__url__": address, "cls": key.encode()} for key in ("1", "x")]
    loader = DataLoader(webdataset.DataPipeline(samples.__iter__, webdataset.decode()), None)
    assert len(list(loader)) == 1
    assert "shard 'https://***@host/a.tar'" in loader.faults[0].message
    assert "secret" not in repr(loader.faults)


def test_install_protects_webdatasets_own_loader(paths, folder):
    with robustload.install() as installed:
        data = decoded(shards(paths, folder)).batched(4)
        loader = webdataset.WebLoader(data, batch_size=None, num_workers=2)
        seen = flat(map(first_pixels, loader.unbatched().shuffle(8).batched(5)))
    assert (len(set(seen)), installed.fault_counts) == (COUNT - 1, {"skipped": 1})


def test_decoding_outside_the_pipeline_loses_only_the_corrupt_image(paths, folder):
    loader = DataLoader(Mapped(shards(paths, folder), load), 4, num_workers=2)
    assert sorted(flat(map(numbers, loader))) == sorted(set(range(COUNT)) - {CORRUPT})
    assert loader.fault_counts == {"skipped": 1}


def records_of(names, **options):
    source = webdataset.WebDataset(names, **{"shardshuffle": False} | options)
    return source.decode().map(lambda sample: sample["json"] | {"cls": sample["cls"]})


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


@pytest.mark.parametrize("damage", TAR_DAMAGE)
def test_a_damaged_shard_costs_its_remaining_samples_which_are_counted(damage, folder):
    names, (spoil, whole) = write_tars(folder, [10] * 5), TAR_DAMAGE[damage]
    spoil(names[1])
    loader = DataLoader(records_of(names), 4, quarantine_dir=folder / "quarantine")
    assert ids(loader) == [*range(10 + whole), *range(20, 50)]
    ((fault,), counts) = loader.faults, loader.fault_counts
    assert (counts, fault.path, fault.candidates) == ({"skipped": 10 - whole}, None, (names[1],))
    assert f"{whole} samples were read, and {10 - whole} samples are lost" in fault.message
    assert records(folder / "quarantine", "entries") == []


def test_a_workers_only_shard_may_be_lost_and_a_compressed_one_cut(folder):
    names = write_tars(folder, [6, 6, 600], "tgz")
    os.unlink(names[0])
    os.truncate(names[2], os.path.getsize(names[2]) * 3 // 4)
    loader = DataLoader(records_of(names), 4, num_workers=3, max_bad=None)
    seen = sorted(ids(loader))
    assert seen == list(range(6, 6 + len(seen))) and 6 < len(seen) < 606
    assert sorted(fault.candidates[0] for fault in loader.faults) == names[::2]


def test_shards_that_were_never_closed_are_no_fault(folder):
    names = write_tars(folder, [10, 10, 10, 3])
    for name, size in zip(names, [10, 10, 10, 3], strict=True):
        os.truncate(name, size * TAR_RECORD)
    loader = DataLoader(records_of(names), 4)
    assert (ids(loader), list(loader.faults)) == (list(range(33)), [])


def test_a_cut_between_records_is_seen_among_shards_of_unequal_length(folder):
    names = write_tars(folder, [10, 11, 12, 13, 14])
    TAR_DAMAGE["cut between records"][0](names[1])
    loader = DataLoader(records_of(names), 4)
    assert ids(loader) == [*range(14), *range(21, 60)]
    assert [fault.candidates for fault in loader.faults] == [(names[1],)]


def test_a_loss_before_a_cache_stops_the_run_and_is_never_kept(folder):
    data = records_of(write_tars(folder, [10] * 2)).map(failing_at(7)).mcached()
    with pytest.raises(ValueError, match=r"(?s)key '00007'.*a cache"):
        list(DataLoader(data, 4))


def shuffled_by_epoch(names, step=dict):
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(names),
        webdataset.detshuffle(8, 8),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.decode(),
        webdataset.map(lambda sample: step(sample["json"])),
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffle_that_counts_epochs_goes_on_counting_after_any_resume(workers, folder):
    names = write_tars(folder, [3, 9, 3, 3, 12, 3, 3, 5])
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    stock = torch.utils.data.DataLoader(shuffled_by_epoch(names), 4, **options)
    epochs = [ids(stock) for _ in range(3)]
    loader = DataLoader(shuffled_by_epoch(names), 4, **options)
    list(loader)
    states, seen = [(loader.state_dict(), 0)], 0
    for batch in loader:
        states.append((loader.state_dict(), seen := seen + len(batch["id"])))
    for state, seen in states[:2] + states[-2:]:
        resumed = DataLoader(shuffled_by_epoch(names), 4, **options)
        resumed.load_state_dict(state)
        assert [ids(resumed), ids(resumed)] == [epochs[1][seen:], epochs[2]]


def test_a_persistent_workers_successor_splits_the_shards_as_the_others_do(folder):
    def die_if_told(row):
        if torch.utils.data.get_worker_info().id == 0 and (folder / "die").exists():
            (folder / "die").unlink()
            os._exit(1)
        return row

    data = shuffled_by_epoch(write_tars(folder, [5] * 8), die_if_told)
    loader = DataLoader(data, 5, num_workers=2, persistent_workers=True)
    list(loader)
    (folder / "die").touch()
    assert [sorted(ids(loader)) for _ in range(2)] == [list(range(40))] * 2
    assert loader.fault_counts == {"retried": 1}


def test_a_shard_is_charged_to_the_budget_of_the_whole_stream(folder):
    names = write_tars(folder, [20] * 10)
    os.unlink(names[0])
    assert len(ids(DataLoader(records_of(names), 4, max_bad=0.1))) == 180
    with pytest.raises(FileNotFoundError, match=r"20 samples are lost, and max_bad=0\.09"):
        list(DataLoader(records_of(names), 4, max_bad=0.09))


def test_shards_of_which_none_can_be_read_stop_the_run_at_once(folder):
    names = write_tars(folder, [4] * 5)
    for name in names:
        TAR_DAMAGE["a web page"][0](name)
    with pytest.raises(tarfile.ReadError, match="Every sample that was tried fails"):
        list(DataLoader(records_of(names, resampled=True), 4, max_bad=None))


def test_a_download_that_breaks_off_once_costs_nothing(folder):
    names, flag = write_tars(folder, [10] * 3), folder / "broke"
    script = (
        f"if [ -e {flag} ]; then cat {names[1]}; else touch {flag}; head -c 9216 {names[1]}; fi"
    )
    loader = DataLoader(records_of([names[0], f"pipe:{script}", names[2]]), 4)
    assert (ids(loader), loader.fault_counts) == (list(range(30)), {"retried": 1})


@pytest.mark.parametrize("handler", [webdataset.ignore_and_continue, webdataset.ignore_and_stop])
def test_what_the_users_handler_drops_of_a_shard_is_counted(handler, folder):
    names = write_tars(folder, [10] * 5)
    os.truncate(names[1], 4 * TAR_RECORD + 515)
    os.unlink(names[3])
    data = records_of(names, handler=handler)
    loader = DataLoader(data, 4, max_bad=0)
    assert ids(loader) == ids(torch.utils.data.DataLoader(data, 4))
    assert loader.fault_counts == {"skipped": 16}


def as_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")


def test_among_ranks_other_shards_make_up_for_a_damaged_one(folder):
    names = write_tars(folder, [10] * 8)
    TAR_DAMAGE["cut in a header"][0](names[2])

    def steps(rank):
        loader = DataLoader(records_of(names, nodesplitter=webdataset.split_by_node), 4)
        return [len(batch["id"]) for batch in loader], dict(loader.fault_counts)

    assert on_ranks(2, steps) == [([4] * 10, {"replaced": 6}), ([4] * 10, {})]


def test_among_ranks_no_unmarked_repeat_enters_an_evaluation(folder, monkeypatch):
    as_rank(monkeypatch)
    names = write_tars(folder, [10] * 4)
    TAR_DAMAGE["cut in a header"][0](names[2])
    with torch.no_grad(), pytest.raises(tarfile.ReadError, match=r"equal_steps=.pad"):
        list(DataLoader(records_of(names, nodesplitter=None), 4, on_error="skip"))


def test_among_ranks_a_loss_of_unknown_size_needs_equal_steps_or_an_endless_stream(folder):
    names = write_tars(folder, [8, 9, 10, 11, 12, 10])
    os.unlink(names[2])

    def steps(rank):
        data = records_of(names, nodesplitter=webdataset.split_by_node)
        with pytest.raises(OSError, match=r"equal_steps=True") if not rank else nullcontext():
            list(DataLoader(data, 4))
        even = len(list(DataLoader(data, 4, equal_steps=True)))
        return even, len(list(DataLoader(data.with_epoch(40), 4)))

    assert on_ranks(2, steps) == [(5, 10), (5, 10)]


def failing_at(*bad):
    def check(row):
        if row["id"] in bad:
            raise ValueError("bad")
        return row

    return check


def in_pairs(source):
    yield from zip(source, source, strict=False)


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, stream, wrap):
        self.stream, self.wrap = stream, wrap

    def __iter__(self):
        return iter(self.wrap(iter(self.stream)))


ENDINGS = {
    "the loader's batches": (lambda data: data, 4),
    "single samples": (lambda data: data, None),
    "its own batches": (lambda data: data.batched(4), None),
    "a stage of the user's": (lambda data: data.compose(in_pairs), None),
    "a wrapper": (lambda data: Wrapper(data, lambda rows: (row for row in rows)), 4),
    "a mix": (lambda data: webdataset.RoundRobin([data]), 4),
}


@pytest.mark.parametrize("bad", [(0,), (15,), (12, 13, 14, 15)])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_takes_every_step_wherever_its_stream_loses_samples(
    ending, bad, folder, monkeypatch
):
    as_rank(monkeypatch)
    (end, size), data = ENDINGS[ending], records_of(write_tars(folder, [16]), nodesplitter=None)
    loader = DataLoader(end(data.map(failing_at(*bad))), size, on_error="replace")
    assert len(list(loader)) == len(list(torch.utils.data.DataLoader(end(data), size)))
    assert loader.fault_counts == {"replaced": len(bad)}


def test_a_loss_before_code_that_may_pair_samples_stops_the_run_until_it_is_allowed(folder):
    data = records_of(write_tars(folder, [16])).map(failing_at(5)).compose(in_pairs)
    with pytest.raises(ValueError, match=r"(?s)key '00005'.*'in_pairs'.*on_error=\"skip\""):
        list(DataLoader(data, None))
    assert len(list(DataLoader(data, None, on_error="skip"))) == 7


def test_a_mix_inside_a_pipeline_loses_only_its_bad_sample_and_its_damaged_shard(folder):
    names = write_tars(folder, [4] * 8)
    os.unlink(names[1])
    parts = [records_of(half).map(failing_at(21)) for half in (names[:4], names[4:])]
    mix = webdataset.RandomMix(parts, longest=True)
    data = webdataset.DataPipeline(mix, webdataset.shuffle(4), webdataset.batched(3))
    assert set(range(32)) - set(ids(DataLoader(data, None))) == {4, 5, 6, 7, 21}


def test_without_gradients_a_pipeline_that_batches_named_samples_goes_on(folder, monkeypatch):
    monkeypatch.setattr(setting, "has_shuffled", False)
    data = webdataset.WebDataset(write_tars(folder, [16]), shardshuffle=False).decode()
    data = data.map(
        lambda one: (torch.full((2,), failing_at(5)(one["json"])["id"]), one["__key__"])
    )
    with torch.no_grad():
        assert sum(len(keys) for _, keys in DataLoader(data.batched(4), None)) == 15
        with pytest.raises(ValueError, match="fixed order"):
            list(DataLoader(data.map_tuple(None, len).batched(4), None))


@pytest.mark.parametrize("fault", ["segv", "hang"])
def test_a_sample_that_always_ends_its_worker_is_lost_behind_an_unseeded_shuffle(fault, folder):
    trouble = Trouble(fault, (37,))
    data = records_of(write_tars(folder, [10] * 6), shardshuffle=6).shuffle(8)
    data = data.map(lambda row: trouble.sample(row["id"]) and row)
    loader = DataLoader(data, 4, num_workers=2, sample_timeout=2 if fault == "hang" else None)
    assert sorted(ids(loader)) == [number for number in range(60) if number != 37]
    (lost,) = (fault for fault in loader.faults if fault.action != "retried")
    assert (lost.action, lost.kind) == ("skipped", "crash" if fault == "segv" else "hang")
    assert "key '00037'" in lost.message


def noisy(row):
    return row | {"noise": torch.rand(()).item()}


def first_of_its_class():
    seen = set()
    return lambda row: row["id"] % 150 not in seen and not seen.add(row["id"] % 150)


RESUMED = {
    "unseeded": (True, lambda data: data.shuffle(8).map(noisy)),
    "its own batches": (True, lambda data: data.shuffle(8).map(noisy).batched(3)),
    "two buffers": (True, lambda data: data.shuffle(4).select(lambda row: row["cls"]).shuffle(4)),
    "with_epoch": (True, lambda data: data.shuffle(8).with_epoch(330)),
    "resampled": (True, lambda data: data.shuffle(8).with_epoch(330)),
    "detshuffle": (True, lambda data: data.compose(webdataset.detshuffle(8)).repeat(2)),
    "draws before a buffer": (False, lambda data: data.map(noisy).shuffle(8)),
    "a filter that remembers": (False, lambda data: data.select(first_of_its_class())),
    "a stage of the user's": (False, lambda data: data.compose(lambda rows: islice(rows, 190))),
}


@pytest.mark.parametrize("pipeline", RESUMED)
def test_a_resume_is_exact_and_reads_few_shards_again_where_it_can(pipeline, folder):
    names, (is_quick, build), read = write_tars(folder, [5] * 40), RESUMED[pipeline], []
    options = {"resampled": True} if pipeline == "resampled" else {"shardshuffle": 40}

    def start():
        source = records_of(names, select_files=lambda name: not read.append(name), **options)
        return DataLoader(build(source.map(failing_at(3, 120))), 2, collate_fn=repr, max_bad=None)

    unbroken, whole, states = start(), [], []
    for batch in unbroken:
        whole.append(batch)
        states.append(unbroken.state_dict())
        torch.rand(is_quick * 1)  # as dropout does
    done, resumed = len(whole) * 9 // 10, start()
    torch.save(states[done - 1], folder / "state")
    resumed.load_state_dict(torch.load(folder / "state", weights_only=True))
    read.clear()
    batches = iter(resumed)
    torch.rand(is_quick * 1)
    assert next(batches) == whole[done]
    assert (len(read) / 2 < 100) == is_quick
    for expected in whole[done + 1 :]:
        torch.rand(is_quick * 1)
        assert next(batches) == expected
    assert list(batches) == []


def test_a_new_worker_reads_only_the_shard_that_the_dead_one_was_at(folder):
    names, trouble = write_tars(folder, [10] * 20), Trouble("segv", (185,), times=1, folder=folder)
    tally = Trouble("none", tuple(range(200)), times=0, folder=folder / "tally")
    tally.folder.mkdir()
    data = records_of(names, select_files=lambda name: not tally.strikes(int(name[:5])))
    loader = DataLoader(data.map(lambda row: trouble.sample(row["id"]) and row), 2, num_workers=1)
    assert ids(loader) == list(range(200))
    assert [number for number in range(200) if tally.tries(number) > 2] == list(range(180, 187))


@pytest.mark.parametrize("format", [1, 2])
def test_a_state_that_a_release_saved_resumes_past_its_losses(format, folder):
    file = FIXTURES / f"pipeline-states-format-{format}.pt"
    saved = torch.load(file, weights_only=True)["webdataset"]
    loader = DataLoader(released.webdataset_stream(folder), 4)
    loader.load_state_dict(saved["state"])
    assert ids(loader) == saved["rest"]


def test_leaving_the_loop_closes_a_pipelines_stages(folder):
    def closing(source):
        try:
            yield from source
        finally:
            closed.append(True)

    closed, data = [], records_of(write_tars(folder, [16]))
    gc.disable()
    try:
        next(iter(DataLoader(data.compose(closing).shuffle(2).map(noisy), 2)))
        assert closed == [True]
    finally:
        gc.enable()
