"""On slow storage, coming files are fetched in threads. No batch and no fault comes of that."""

import io
import random
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.cache import (
    Named,
    Unnamed,
    cached,
    counts,
    epoch,
    settle,
    slow_down_opens,
    take_opens,
    uncached,
    unreachable,
    write_images,
)
from support.loader import seed_all
from torch.utils import data

import robustload
from robustload import DataLoader, _platform
from robustload._sampling.forecast import Forecast

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
COUNT = 48
UNTIL_KNOWN = 8
"""Files that a fetcher may read itself: three tell it that the storage is slow, and it does not
wait for a thread that has not begun."""


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("near"), COUNT)


@pytest.fixture
def far(tmp_path):
    slow_down_opens()
    return write_images(tmp_path / "far", COUNT)


def pixels(samples):
    """Without the file's name, which is among the facts of a Pillow image."""
    return [sample[:4] if isinstance(sample[1], str) else sample for sample in samples]


@pytest.mark.parametrize(
    "read",
    [
        *("pillow", "pillow alias", "pil_loader", "pillow bytes", "torchvision"),
        *("torchvision alias", "opencv", "opencv bytes", "imageio", "read_image", "read_mask"),
    ],
)
def test_each_reader_gets_its_files_from_the_threads_and_then_needs_none(read, near, far, tmp_path):
    loader, expected = cached(Named(far, read)), pixels(uncached(Named(near, read)))
    assert pixels(epoch(loader)) == expected
    itself, ahead = take_opens(tmp_path)
    assert len(set(itself)) <= UNTIL_KNOWN and len(ahead) == len(set(ahead))
    assert pixels(epoch(loader)) == expected
    assert counts(loader) == (COUNT, 0)
    if _platform.STATS_SHOW_EDITS:
        assert take_opens(tmp_path) == ([], [])


class OwnSampler(data.Sampler):
    def __iter__(self):
        return (random.randrange(COUNT) for _ in range(COUNT))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2, "shuffle": True},
        {"isolate": True, "shuffle": True},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 2, "sampler": OwnSampler()},
    ],
    ids=lambda options: " ".join(options),
)
def test_workers_read_ahead(options, far, tmp_path):
    seed_all(0)
    loader = DataLoader(Named(far), 12, collate_fn=list, cache=True, **options)
    assert len(epoch(loader)) == COUNT
    assert len(take_opens(tmp_path)[0]) <= UNTIL_KNOWN * options.get("num_workers", 1)


def test_our_csv_dataset_reads_ahead(far, tmp_path):
    (tmp_path / "a.csv").write_text("file,label\n" + "".join(f"{p.name},x\n" for p in far))
    dataset = robustload.CsvDataset(tmp_path / "a.csv", far[0].parent)
    take_opens(tmp_path)  # of the headers from which the dataset learns its images' depth
    epoch(cached(data.Subset(dataset, range(40))))
    itself, ahead = take_opens(tmp_path)
    assert len(itself) <= UNTIL_KNOWN and max(ahead) == "039.png"


SAMPLERS = {
    "sequential": dict,
    "shuffled": lambda: {"shuffle": True},
    "with a generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "dropping": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "replacing": lambda: {"sampler": data.RandomSampler(range(300), True, 333)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(10, 300))},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 300, 300)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(300), 2, 1)},
    "own": lambda: {"sampler": OwnSampler()},
}


class Drawing:
    """Its samples, and even its paths, draw from the generators that the samplers use."""

    def __len__(self):
        return 300

    def sample_path(self, index):
        return f"no such file {torch.rand(1).item() + random.random()}"

    def __getitem__(self, index):
        return index, torch.rand(1).item(), random.random()


@pytest.fixture
def foreseen(monkeypatch):
    told, after = [], Forecast.after

    def telling(*arguments):
        told.extend(batches := after(*arguments))
        return batches

    monkeypatch.setattr(Forecast, "after", telling)
    return told


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_forecast_is_right_and_draws_nothing(name, foreseen):
    def run(kind, **ours):
        seed_all(0)
        loader = kind(Drawing(), collate_fn=list, **{"batch_size": 32, **SAMPLERS[name]()}, **ours)
        abandoned = next(iter(loader))
        foreseen.clear()
        return abandoned, list(loader), torch.rand(1).item(), random.random()

    expected = run(data.DataLoader)
    assert run(DataLoader, cache=True) == expected
    later = expected[1][1:] * (name != "own")
    assert foreseen == [one[0] if name == "unbatched" else [row[0] for row in one] for one in later]


def test_a_resumed_epoch_is_foreseen_from_where_it_stands(foreseen):
    loader = DataLoader(range(100), 10, shuffle=True, cache=True)
    batches = iter(loader)
    next(batches), next(batches)
    state, rest = loader.state_dict(), [batch.tolist() for batch in batches]
    foreseen.clear()
    loader.load_state_dict(state)
    assert [batch.tolist() for batch in loader] == rest
    assert foreseen == rest[1:]


def test_a_read_ahead_that_fails_or_hangs_is_no_fault(near, far, tmp_path):
    for number, word in {20: "fail", 21: "hang", 30: "hang"}.items():
        far[number] = far[number].rename(far[number].with_name(f"{word}{number}.png"))
    settle()
    loader = cached(Named(far, "read_image"), num_workers=1)
    assert epoch(loader) == uncached(Named(near, "read_image"))
    assert loader.faults == []
    itself, ahead = take_opens(tmp_path)
    assert {"fail20.png", "hang21.png", "hang30.png"} <= set(itself) & set(ahead)


def wait_until_fetched(top, names):
    fetched = set()
    while not names <= fetched:
        time.sleep(0.2)
        fetched.update(take_opens(top)[1])
    time.sleep(0.1)
    return fetched


def test_a_file_that_changes_after_it_was_fetched_is_read_again(near, far, tmp_path):
    batches = iter(cached(Named(far, "read_image")))
    next(batches), next(batches)
    wait_until_fetched(tmp_path, {"040.png"})
    far[40].write_bytes(near[0].read_bytes())
    assert epoch(batches)[32] == Named(near, "read_image")[0]


def test_a_file_from_memory_behaves_as_an_open_file(tmp_path):
    def use(path):
        with open(path, "rb") as file:
            told = file.name == path, file.mode, isinstance(file, io.BufferedReader)
            start = file.readline(), file.peek(1)[:1], file.tell(), file.seek(-16, 2), file.read(3)
            with pytest.raises(OSError, match="Invalid argument"):
                file.seek(-1000, 2)
            file.seek(128)
            through_descriptor = np.fromfile(file, np.int64, 2).tolist(), file.read(8)
        whole = Path(path).read_bytes(), np.load(path).tolist()
        return told, start, through_descriptor, file.closed, whole

    for folder in ("far", "near"):
        (tmp_path / folder).mkdir()
        for number in range(8):
            np.save(tmp_path / folder / f"{number}.npy", np.arange(9) + number)
    settle()
    far, near = (sorted((tmp_path / folder).iterdir()) for folder in ("far", "near"))
    assert epoch(cached(Named(far, use))) == uncached(Named(near, use))
    assert take_opens(tmp_path)[1]


def test_without_sample_path_it_says_so_and_only_the_first_epoch_is_slow(far, tmp_path, caplog):
    loader = cached(Unnamed(far[:12]))
    epoch(loader)
    assert take_opens(tmp_path) == ([path.name for path in far[:12]], [])
    assert "sample_path(index), which turns reading ahead on" in str(loader.stats)
    epoch(loader)
    assert caplog.text.count("give the dataset a method sample_path(index)") == 1
    assert take_opens(tmp_path) == ([], []) or not _platform.STATS_SHOW_EDITS


def test_files_that_no_known_reader_takes_are_fetched_for_the_systems_cache(far, tmp_path):
    next(batches := iter(cached(Named(far, unreachable))))
    later = {path.name for path in far[4:]}
    assert wait_until_fetched(tmp_path, later) == later
    assert len(epoch(batches)) == len(later)


def threads_ahead():
    return {thread for thread in threading.enumerate() if thread.name == "robustload-ahead"}


@pytest.mark.needs("linux")
def test_quick_storage_gets_no_threads(near, caplog):
    for thread in threads_ahead():
        thread.join()
    epoch(cached(Named(near)))
    assert not threads_ahead()
    assert "sample_path" not in caplog.text


def test_the_threads_end_by_themselves(far):
    next(iter(cached(Named(far))))
    assert threads_ahead()
    for thread in threads_ahead():
        thread.join(30)
    assert not threads_ahead()


def _bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.needs("linux")
@pytest.mark.parametrize("kind", [Named, Unnamed])
def test_a_shard_is_not_kept_whole_and_a_sample_reads_only_its_part(kind, far, tmp_path):
    (shard := far[0].with_name("shard.bin")).write_bytes(random.Random(0).randbytes(size := 2**22))
    settle()

    def record(path):
        with open(path, "rb") as file:
            file.seek(size // 2)
            return file.read(100)

    dataset = kind([shard] * 16, record)
    loader, before = cached(dataset, tmp_path / "cache"), _bytes_read()
    assert epoch(loader) == [record(shard)] * 16
    assert _bytes_read() - before < 4 * size
    assert sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) == 0
