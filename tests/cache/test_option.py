"""`cache=` as a loader's option: its batches, its bounds, its faults and its life."""

import copy
import gc
import json
import os
import pickle
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import torchvision
from PIL import Image
from support.cache import (
    ONE_OF_EACH,
    Augmented,
    Named,
    Unnamed,
    cached,
    counts,
    epoch,
    settle,
    take_opens,
    uncached,
    write_images,
)
from support.loader import assert_same, seed_all, with_small_disk
from support.rescue import noise, with_bad_checksum
from support.system import handles, has_ended, start_script

import robustload
from robustload import DataLoader, _platform, _run
from robustload._cli import main
from robustload._loader.keeper import keeper_of
from robustload._platform import program

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path / "images", 12)


@pytest.fixture
def far(tmp_path):
    return write_images(tmp_path / "far", 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "on_disk"),
    [
        ({}, False),
        ({"num_workers": 2}, False),
        ({"num_workers": 2, "persistent_workers": True}, True),
        ({"isolate": True, "rescue": False}, False),
    ],
    ids=str,
)
def test_the_batches_are_torchs_and_the_second_epoch_hits(options, on_disk, paths, tmp_path):
    torchs = {name: options[name] for name in options.keys() - {"isolate", "rescue"}}
    dataset, cache = Augmented(paths), tmp_path / "cache" if on_disk else True
    seed_all(0)
    stock = torch.utils.data.DataLoader(dataset, 4, shuffle=True, **torchs)
    expected = [list(stock), list(stock), torch.rand(1)]
    seed_all(0)
    loader = DataLoader(dataset, 4, shuffle=True, cache=cache, **options)
    assert_same(list(loader), expected[0])
    assert counts(loader) == (0, 12)
    assert_same([list(loader), torch.rand(1)], expected[1:])
    assert counts(loader) == (12, 0)


@pytest.mark.slow
def test_spawned_workers_share_the_cache_with_this_process(paths):
    dataset = Named(paths, "opencv")
    loader = cached(dataset, num_workers=2, multiprocessing_context="spawn")
    assert epoch(loader) == uncached(dataset)
    loader.num_workers = 0
    assert epoch(loader) == uncached(dataset)
    assert counts(loader) == (12, 0)


def test_install_gives_torchs_own_loader_a_cache(far, tmp_path):
    loader = torch.utils.data.DataLoader(Named(far, "read_image"), 4, collate_fn=list)
    with robustload.install(cache=True):
        first = epoch(loader)
        assert take_opens(tmp_path)[1]
        assert epoch(loader) == first
    assert keeper_of(loader).stats(loader).cache_hits == len(far)


@pytest.mark.parametrize(
    ("words", "cache"),
    [
        ("--cache a.py --cache b.py", True),
        ("--cache --isolate a.py", True),
        ("--cache -m a", True),
        ("--cache kept a.py --epochs 3", "kept"),
        ("a.py --cache b.py", None),
    ],
)
def test_run_takes_cache_with_a_directory_or_without(words, cache, tmp_path, monkeypatch):
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(program, "run", lambda *given: started.extend(given) or 0)
    (tmp_path / "a.py").touch()
    assert main(["run", *words.split()]) == 0
    command, environment = started
    assert words.endswith(" ".join(command[1:])) and command[1] in ("a.py", "-m")
    found = json.loads(environment[_run.VARIABLE])["options"].get("cache")
    assert found == (str(tmp_path / cache) if cache == "kept" else cache)


def test_a_stream_is_cached_too(paths):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from Unnamed(paths, "pillow bytes")

    loader = cached(Stream())
    assert epoch(loader) == epoch(loader) == list(Stream())
    assert counts(loader) == (12, 0)


def test_a_dataset_inside_a_robust_dataset_is_cached(paths):
    loader = cached(robustload.RobustDataset(Named(paths)))
    assert epoch(loader) == epoch(loader)
    assert counts(loader) == (12, 0)


@pytest.mark.parametrize("limit", [0, 1000, 20_000, 2e4])
def test_a_full_cache_keeps_what_it_has_and_stays_within_its_bound(limit, paths, tmp_path):
    dataset = Named(paths, "read_image")
    loader = cached(dataset, tmp_path / "cache", cache_bytes=limit)
    for _ in range(3):
        assert epoch(loader) == uncached(dataset)
    assert sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) <= limit
    assert counts(loader) == ((7, 5) if limit > 1000 else (0, 12))


def test_the_default_bound_is_half_of_the_free_memory(paths, monkeypatch):
    monkeypatch.setattr(_platform, "memory_room", lambda: _platform.MemoryRoom(10**9, 40_000))
    loader = cached(Named(paths, "read_image"))
    assert epoch(loader) == epoch(loader)
    assert counts(loader) == (7, 5)


def test_nothing_is_kept_once_others_have_taken_the_memory(paths, monkeypatch):
    free = iter([10**9])
    monkeypatch.setattr(
        _platform, "memory_room", lambda: _platform.MemoryRoom(0, next(free, 10**8))
    )
    loader = cached(Named(paths), cache_bytes=10**9)
    assert epoch(loader) == epoch(loader)
    assert counts(loader) == (0, 12)


@pytest.mark.slow
@pytest.mark.needs("linux")
def test_a_small_dev_shm_does_not_matter_and_a_full_disk_only_costs_speed(tmp_path):
    write_images(tmp_path / "images", 8, ".jpg", (300, 400, 3))
    if not (prefix := with_small_disk("/dev/shm", "1m")):
        pytest.skip("this user cannot mount a file system")
    source = f"""
        import os, pathlib
        from support.cache import *

        dataset = Named(sorted(pathlib.Path({str(tmp_path / "images")!r}).iterdir()))
        for cache in (True, "/dev/shm/cache"):
            loader = cached(dataset, cache, cache_bytes=10**9)
            assert epoch(loader) == epoch(loader) == uncached(dataset) and not loader.faults
            print(*map(bool, counts(loader)), os.listdir("/dev/shm"))
    """
    output, errors = start_script(tmp_path, source, before=prefix).communicate()
    assert output.splitlines() == ["True False []", "True True ['cache']"], errors


@pytest.mark.slow
def test_a_killed_run_leaves_its_directory_for_the_next_and_nothing_else(
    paths, tmp_path, tmp_path_factory
):
    scratch = tmp_path_factory.mktemp("t")  # a fork server's socket must have a short path
    source = f"""
        import time
        from support.cache import *

        if __name__ == "__main__":
            dataset = Named({list(map(str, paths))!r})
            epoch(cached(dataset, {str(tmp_path / "cache")!r}))
            batches = iter(cached(dataset, num_workers=1))
            next(batches)
            print("loading", flush=True)
            time.sleep(600)
    """
    folders = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch))
    with start_script(tmp_path, source, env=folders) as script:
        assert script.stdout.readline() == "loading\n", script.stderr.read()
        family = [psutil.Process(script.pid), *psutil.Process(script.pid).children(recursive=True)]
        script.kill()
        assert all(map(has_ended, family))
    left = [file.name for file in scratch.rglob("*") if file.is_file()]
    assert [name for name in left if not name.startswith("_remote_module")] == []  # torch 2.6's
    loader = cached(dataset := Named(paths), tmp_path / "cache")
    assert epoch(loader) == uncached(dataset)
    assert counts(loader) == (12, 0)


@pytest.mark.slow
def test_the_memory_goes_with_the_loader(paths):
    epoch(loader := cached(Named(paths)))
    gc.collect()
    before = handles()
    del loader
    gc.collect()
    assert handles() <= before - 9


def test_a_copy_of_a_loader_begins_with_an_empty_cache(paths):
    epoch(loader := cached(Named(paths)))
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert epoch(twin) == epoch(loader)
        assert (counts(twin), counts(loader)) == ((0, 12), (12, 0))


@pytest.mark.slow
@pytest.mark.parametrize("read", ONE_OF_EACH[:5])
def test_a_rescue_is_counted_in_every_epoch(read, paths):
    paths[3].write_bytes(with_bad_checksum(paths[3].read_bytes(), b"IHDR"))
    loader = cached(Named(paths, lambda path: Named([path], read)[0][0]))
    for _ in range(2):
        assert len(epoch(loader)) == 12
    assert [(fault.index, fault.action) for fault in loader.faults] == [(3, "rescued")] * 2
    assert loader.stats.cache_hits == 11


def test_a_repair_is_counted_at_every_hit_under_the_files_own_name(tmp_path):
    read = partial(robustload.read_image, allow_truncated=True)
    paths = write_images(tmp_path, 2, ".jpg", (64, 64, 3))
    cut = paths[0].read_bytes()[:-1000]
    for path in paths:
        path.write_bytes(cut)
    loader = cached(Named(paths, read))
    assert epoch(loader) == epoch(loader)
    assert counts(loader) == (2, 0)
    found = [(fault.action, fault.path) for fault in loader.faults]
    assert found == [("repaired", str(path)) for path in paths] * 2


def test_torchvisions_clipping_is_still_mended_and_counted(tmp_path):
    (tmp_path / "one").mkdir()
    Image.fromarray(noise(8, 8, dtype=np.uint16)).save(tmp_path / "one" / "a.png")
    dataset = torchvision.datasets.ImageFolder(tmp_path, np.array)
    loader = cached(dataset)
    assert_same([epoch(loader), epoch(loader)], [epoch(cached(dataset, None))] * 2)
    assert loader.fault_counts == {"repaired": 2}


def test_a_later_run_still_gets_the_readers_warning(tmp_path, caplog):
    Image.fromarray(noise(8, 8, dtype=np.uint16) >> 6).save(tmp_path / "dark.png")
    settle()
    for hits in range(2):
        caplog.clear()
        epoch(loader := cached(Named([tmp_path / "dark.png"], "read_image"), tmp_path / "cache"))
        assert loader.stats.cache_hits == hits
        assert "dark.png' has 16 bits but uses only the low" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("read", ONE_OF_EACH)
def test_a_quarantined_file_is_kept_out_and_the_others_still_hit(read, paths, tmp_path):
    paths[5].write_bytes(b"no image")
    dataset = Unnamed(paths, lambda path: Named([path], read)[0][0])
    loader = cached(dataset, quarantine_dir=tmp_path / "quarantine", max_bad=None, on_error="skip")
    for _ in range(2):
        assert len(epoch(loader)) == 11
    assert counts(loader) == (11, 0)
    assert {fault.path for fault in loader.faults} == {str(paths[5])}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cache": 5}, "cache must be True for memory, or a directory, not 5"),
        ({"cache": ""}, "cache must be"),
        ({"cache_bytes": "8GB"}, "number of bytes, such as 8e9, not '8GB'"),
        ({"cache_bytes": 0.5}, "number of bytes"),
        ({"cache_bytes": -1}, "number of bytes"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        DataLoader([1], **options)


def test_a_file_is_no_place_for_a_cache(paths):
    before = paths[0].read_bytes()
    with pytest.raises(OSError, match=r"cannot keep a cache in .*000\.png.*Give cache= a direc"):
        epoch(cached(Named(paths), paths[0]))
    assert paths[0].read_bytes() == before


def test_a_subclass_may_make_an_attribute_called_cache_at_any_time():
    class Replaying(DataLoader):
        def __iter__(self):
            if not hasattr(self, "cache"):
                self.cache = []
                self.cache += super().__iter__()
            return iter(self.cache)

    loader = Replaying(range(4), batch_size=None)
    assert list(loader) == list(loader) == [0, 1, 2, 3]


def test_the_stats_say_what_to_try_next(paths, monkeypatch):
    monkeypatch.setattr(_platform, "cores", lambda: 0)

    def advice(loader):
        epoch(loader)
        clock = loader._robustload.epoch.delivery.clock
        clock.slowest = 0.0, clock.slowest[1]  # on a busy machine, one sample may stand out
        return str(loader.stats)

    assert "Try DataLoader(cache=True)" in advice(cached(Named(paths), None))
    assert "are images, DataLoader(cache=True)" in advice(cached(Unnamed(paths), None))
    assert "cache" not in advice(cached(Named([os.devnull] * 12, len), None))
    assert "the cache is filling" in advice(loader := cached(Named(paths)))
    assert "cache" not in advice(loader)
    assert "no room for 12 images. Raise cache_bytes" in advice(cached(Named(paths), cache_bytes=9))
