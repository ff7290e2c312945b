"""Whatever happens to the files, the cache or a worker, the pixels are the file's."""

import errno
import multiprocessing
import os
import random
import shutil
import time
import zipfile
from pathlib import Path

import cv2
import numpy as np
import PIL
import psutil
import pytest
import torchvision
from PIL import Image
from support.cache import ONE_OF_EACH, Named, cached, counts, epoch, settle, uncached, write_images
from support.rescue import noise
from support.system import kill_this_process

from robustload import _platform
from robustload._cache import encoded, files, forms, index, opening
from robustload._cache.entries import Entries
from robustload._cache.store import Store

pytestmark = pytest.mark.filterwarnings("ignore")


def same_size_png(path, seed):
    Image.fromarray(noise(24, 32, 3, seed=seed)).save(path, "PNG", compress_level=0)


def edit_in_place(path, seed):
    """The same inode, size and time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        same_size_png(file, seed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def replace_file(path, seed):
    same_size_png(draft := path.with_name("draft"), seed)
    shutil.copystat(path, draft)
    os.replace(draft, path)


@pytest.mark.slow
@pytest.mark.parametrize("read", ONE_OF_EACH)
def test_a_changed_file_is_decoded_again(read, tmp_path):
    same_size_png(path := tmp_path / "a.png", 0)
    dataset = Named([path], read)
    loader = cached(dataset)
    changes = [(change, wait) for change in (edit_in_place, replace_file) for wait in (1, 0, 0)]
    for seed, (change, wait) in enumerate(changes, 1):
        change(path, seed)
        if wait:
            settle()
        assert epoch(loader) == uncached(dataset)
        assert counts(loader) == (0, 1)
        assert epoch(loader) == uncached(dataset)
        assert counts(loader) == (1, 0)


@pytest.mark.parametrize("wait", [True, False])
def test_a_file_that_changes_while_opencv_reads_it_is_not_kept(wait, tmp_path, monkeypatch):
    same_size_png(path := tmp_path / "a.png", 0)
    if wait:
        settle()
    real, dataset = files.read_content, Named([path], "opencv")
    loader = cached(dataset)
    with monkeypatch.context() as patches:
        patches.setattr(encoded, "read_content", lambda *a: (real(*a), edit_in_place(path, 1))[0])
        epoch(loader)
    edit_in_place(path, 0)
    assert epoch(loader) == uncached(dataset)


def test_a_file_that_changes_between_pillows_open_and_load_leaves_no_old_pixels(tmp_path):
    def open_and_edit(path):
        image = Image.open(path)
        edit_in_place(tmp_path / "a.png", 1)
        settle()
        return image

    same_size_png(path := tmp_path / "a.png", 0)
    epoch(cached(Named([path], open_and_edit), tmp_path / "cache"))
    assert epoch(cached(dataset := Named([path]), tmp_path / "cache")) == uncached(dataset)


@pytest.mark.slow
def test_times_of_zero_are_no_evidence_that_a_file_is_the_same(tmp_path, monkeypatch):
    """As in a SquashFS image that was built to be reproducible."""
    real = files.stamp_of
    monkeypatch.setattr(
        encoded, "stamp_of", lambda path: real(path)._replace(modified=0, changed=0, settled=True)
    )
    monkeypatch.setattr(files, "stamp_of", encoded.stamp_of)
    same_size_png(path := tmp_path / "a.png", 0)
    epoch(loader := cached(dataset := Named([path], "opencv")))
    edit_in_place(path, 1)
    assert epoch(loader) == uncached(dataset)


def test_the_same_name_in_another_folder_is_another_file(tmp_path, monkeypatch):
    loader = cached(dataset := Named(["a.png"], "opencv"))
    for seed in range(2):
        (folder := tmp_path / str(seed)).mkdir()
        same_size_png(folder / "a.png", seed)
        settle()
        monkeypatch.chdir(folder)
        assert epoch(loader) == uncached(dataset)


def test_a_file_that_is_gone_is_a_fault(tmp_path):
    paths = write_images(tmp_path, 4)
    loader = cached(Named(paths, "read_image"), retries=0, max_bad=None, on_error="skip")
    epoch(loader)
    paths[2].unlink()
    assert len(epoch(loader)) == 3
    assert [(fault.index, fault.action) for fault in loader.faults] == [(2, "skipped")]


def test_a_copy_of_the_data_is_not_decoded_again(tmp_path):
    epoch(cached(Named(write_images(tmp_path / "a", 3), "opencv"), tmp_path / "cache"))
    loader = cached(Named(write_images(tmp_path / "b", 3), "opencv"), tmp_path / "cache")
    epoch(loader)
    assert counts(loader) == (3, 0)


def _flip_bits(data, chance):
    data = bytearray(data)
    for _ in range(len(data) // 300 + 1):
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    return data


DAMAGE = {
    "flipped bits": _flip_bits,
    "cut": lambda data, chance: data[: chance.randrange(len(data))],
    "zeros": lambda data, chance: bytes(len(data)),
    "noise": lambda data, chance: chance.randbytes(len(data)),
    "halves swapped": lambda data, chance: data[len(data) // 2 :] + data[: len(data) // 2],
    "emptied": lambda data, chance: b"",
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("names", ["*index", "*data*", "*"])
def test_a_damaged_cache_gives_the_right_pixels_and_mends(damage, names, tmp_path):
    paths, chance = write_images(tmp_path / "images", 16), random.Random(0)
    datasets = [Named(paths, read) for read in ("pillow", "torchvision", "read_image")]
    for dataset in datasets:
        epoch(cached(dataset, tmp_path / "cache"))
    for file in sorted((tmp_path / "cache").glob(names)):
        file.write_bytes(DAMAGE[damage](file.read_bytes(), chance))
    missed = 0
    for dataset in datasets:
        loader = cached(dataset, tmp_path / "cache")
        assert epoch(loader) == uncached(dataset)
        missed += loader.stats.cache_misses
        assert epoch(loader) == uncached(dataset)
        assert (counts(loader), loader.faults) == ((16, 0), [])
    assert missed or names == "*index"  # one of an image's two keys may be left


@pytest.mark.needs("posix")
def test_a_cache_that_is_deleted_during_a_run_begins_again(tmp_path):
    dataset = Named(write_images(tmp_path / "images", 8))
    loader = cached(dataset, tmp_path / "cache")
    for _ in loader:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert epoch(loader) == epoch(loader) == uncached(dataset)
    assert counts(loader) == (8, 0)


@pytest.mark.parametrize(
    ("read", "holder", "name"),
    [
        ("pillow", PIL, "__version__"),
        ("pillow", Image.core, "zlib_version"),
        ("torchvision", torchvision, "__version__"),
        ("opencv", cv2, "__version__"),
        ("opencv", cv2, "getBuildInformation"),
        ("imageio", opening.metadata, "version"),
        ("read_image", opening.metadata, "version"),
    ],
)
def test_a_new_decoder_decodes_again(read, holder, name, tmp_path, monkeypatch):
    dataset = Named(write_images(tmp_path / "images", 2), read)
    epoch(cached(dataset, tmp_path / "cache"))
    monkeypatch.setattr(
        holder, name, (lambda *_: "99.0") if callable(getattr(holder, name)) else "99.0"
    )
    monkeypatch.setattr(opening, "_versions", opening._versions.__wrapped__)
    epoch(loader := cached(dataset, tmp_path / "cache"))
    assert counts(loader) == (0, 2)


def test_an_entry_cannot_ask_for_an_array_of_objects():
    with pytest.raises(ValueError, match="O"):
        forms.ARRAY.blank(["|O", [1], [8], True])


@pytest.mark.slow
@pytest.mark.needs("fork")
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_worker_that_is_killed_in_any_write_leaves_no_wrong_entry(on_disk, tmp_path, monkeypatch):
    """Each worker dies half-way through one write further on than the last one did."""
    real, deaths, written = _platform.SharedFile.write, multiprocessing.RawValue("i"), []

    def write(file, offset, data):
        written.append(offset)
        if len(written) > 30 + deaths.value and deaths.value < 6:
            deaths.value += 1
            real(file, offset, data[: len(data) // 2])
            kill_this_process()
        return real(file, offset, data)

    monkeypatch.setattr(_platform.SharedFile, "write", write)
    dataset = Named(write_images(tmp_path / "images", 60), "opencv")
    loader = cached(dataset, tmp_path / "cache" if on_disk else True, num_workers=1)
    for _ in range(3):
        assert epoch(loader) == uncached(dataset)
    assert (deaths.value, loader.stats.cache_misses) == (6, 0)


def _get(store, key, size):
    buffer = memoryview(bytearray(size))
    return store.get(key, lambda description: (buffer, buffer))


def _payload(number):
    return random.Random(number).randbytes(1 + number % 700)


def _key(number):
    return random.Random(f"key {number}").randbytes(16)


def test_a_place_under_another_key_gives_a_miss(tmp_path):
    """A disk that mixes up two sectors of the index can do this."""
    store = Store(str(tmp_path), None)
    assert store.put(_key(0), b"", b"zero") and store.put(_key(1), b"", b"one.", _key(2))
    assert _get(store, _key(2), 4) == b"one."
    places = index.Index(_platform.SharedFile.named(str(next(tmp_path.glob("*index"))), True))
    assert places.set(_key(2), places.get(_key(0)), bool)
    assert _get(store, _key(2), 4) is None


def test_a_cache_of_format_1_is_still_read(tmp_path):
    """Each entry is the numbers 0 to 5 in one form, and has a second key."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "cache-format-1.zip") as sample:
        sample.extractall(tmp_path)
    kept = Entries(opening.open_cache(tmp_path, None, None))
    as_bytes = {
        "ARRAY": np.ndarray.tobytes,
        "TENSOR": lambda tensor: tensor.numpy().tobytes(),
        "PIXELS": bytes,
        "IMAGE": Image.Image.tobytes,
        "RECORD": lambda record: record[0],
    }
    for name, convert in as_bytes.items():
        for key in (name.ljust(16), name.rjust(16)):
            assert convert(kept.get(key.encode(), getattr(forms, name))) == bytes(range(6))


def _put_all(store, numbers):
    for number in numbers:
        store.put(_key(number), b"", _payload(number))


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_processes_that_write_at_once_lose_no_entry():
    store = Store(None, None)
    writers = [
        multiprocessing.Process(target=_put_all, args=(store, range(start, 3000, 3)))
        for start in range(3)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    for number in range(3000):
        assert _get(store, _key(number), len(_payload(number))) == _payload(number)


def _hold_the_lock(store):
    with store._locked():
        psutil.Process().suspend()


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_a_suspended_writer_stops_nobody_and_its_death_frees_the_lock():
    store = Store(None, None)
    assert store.put(_key(0), b"", b"kept")
    (holder := multiprocessing.Process(target=_hold_the_lock, args=(store,))).start()
    try:
        while psutil.Process(holder.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        assert not any(store.put(_key(number), b"", b"lost") for number in range(1, 1000))
        assert _get(store, _key(0), 4) == b"kept"
    finally:
        holder.kill()
        holder.join()
    assert store.put(_key(1), b"", b"kept")


@pytest.mark.slow
@pytest.mark.needs("fork")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_on_a_mount_without_locks_the_cache_fills_and_is_right(code, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.lockf", no_locks)
    dataset = Named(write_images(tmp_path / "images", 96), "opencv")
    loader = cached(dataset, tmp_path / "cache", num_workers=3)
    for workers in (3, 0, 0):  # Writers that collide lose entries, which the next epoch makes good.
        loader.num_workers = workers
        assert epoch(loader) == uncached(dataset)
    assert counts(loader) == (96, 0)
