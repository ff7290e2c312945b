"""WebDataset over local shards."""

import io
import tarfile
from pathlib import Path

import pytest
import torch
import webdataset
from PIL import Image
from support.frameworks import CORRUPT, COUNT, Mapped, flat, numbers, to_sample
from support.loader import Trouble, records

import robustload
from robustload import DataLoader, LoadError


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
    data = shards(clean.paths, folder).shuffle(COUNT, initial=COUNT).map(load)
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
    assert "shard 'https://host/a.tar'" in loader.faults[0].message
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
