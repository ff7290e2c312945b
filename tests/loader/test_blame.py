"""Nothing is blamed without evidence, and no good file is kept out."""

import io
import json
import os
import random
import time
import traceback

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support import loader as support
from support.loader import ids, records
from torch.utils.data import Subset

import robustload
from robustload import DataLoader
from robustload._faults.classify import users_line
from robustload._faults.quarantine import Entry, Quarantine
from robustload._scan.stored import user_line

pytestmark = pytest.mark.slow


class Shards:
    """Record 333 fails. `places` says which of 20 files holds each record."""

    def __init__(self, folder, fault, places):
        self.files, self.fault, self.places = support.write_files(folder, 20, {}), fault, places

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        (file := self.files[self.places[index]]).read_text()  # noqa: F841
        return support.FAULTS[self.fault]() if index == 333 else (0, index)


class NamedShards(Shards):
    def sample_path(self, index):
        return self.files[self.places[index]]


@pytest.mark.parametrize("kind", [Shards, NamedShards])
@pytest.mark.parametrize("fault", ["segv", "exception"])
@pytest.mark.parametrize("layout", ["split at random", "interleaved"])
def test_a_shard_is_never_blamed_in_whatever_order_its_records_lie(kind, fault, layout, tmp_path):
    order, places = list(range(1000)), [index % 20 for index in range(1000)]
    if layout == "split at random":
        places.sort()
        random.Random(0).shuffle(order)
    dataset = Subset(kind(tmp_path / "data", fault, places), order)
    loader = DataLoader(dataset, 50, num_workers=1, quarantine_dir=tmp_path / "q")
    assert sorted(ids(loader)) == [index for index in range(1000) if index != 333]
    (lost,) = loader.faults
    assert (lost.path, lost.candidates) == (None, (str(dataset.dataset.files[places[333]]),))
    assert records(tmp_path / "q", "entries") == []


class Stalling(support.NamedFiles):
    """From sample 6 on, every read blocks for `seconds`, as on a network drive that stalls."""

    def __init__(self, paths, seconds):
        super().__init__(paths)
        self.began, self.seconds = paths[0].with_name("began"), seconds

    def __getitem__(self, index):
        if index == 6 and not self.began.exists():
            self.began.touch()
        while self.began.exists() and time.time() < self.began.stat().st_mtime + self.seconds:
            time.sleep(0.02)
        return super().__getitem__(index)


def test_a_stall_of_several_timeouts_costs_no_sample_and_keeps_no_file_out(tmp_path):
    dataset = Stalling(support.write_files(tmp_path / "data", 12, {}), seconds=2.9)
    loader = DataLoader(dataset, 2, num_workers=1, sample_timeout=1, quarantine_dir=tmp_path / "q")
    assert ids(loader) == list(range(12))
    assert loader.fault_counts == {"retried": 1}
    assert records(tmp_path / "q", "entries") == []


def jpeg():
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class Pictures:
    def __init__(self, folder, read=robustload.read_image):
        self.paths, self.read = [str(folder / f"{number}.jpg") for number in range(8)], read
        for path in self.paths:
            with open(path, "wb") as file:
                file.write(jpeg())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.read(self.paths[index])
        return 0, index


def test_a_file_that_was_read_while_being_copied_loads_in_the_next_run(tmp_path):
    def read_and_finish_the_copy(path):
        try:
            robustload.read_image(path)
        except robustload.DecodeError:
            failures.append(path)
            if len(failures) == 2:  # the copy ends just after the last try has read the file
                (tmp_path / "3.jpg").write_bytes(jpeg())
            raise

    failures, dataset = [], Pictures(tmp_path, read_and_finish_the_copy)
    (tmp_path / "3.jpg").write_bytes(jpeg()[:2000])
    assert 3 not in ids(DataLoader(dataset, 4, quarantine_dir=tmp_path / "q"))
    assert ids(DataLoader(dataset, 4, quarantine_dir=tmp_path / "q")) == list(range(8))


@pytest.mark.parametrize("fault", ["undecodable", "segv"])
@pytest.mark.parametrize("same_loader", [False, True])
def test_a_backup_that_is_restored_with_its_times_loads_again(fault, same_loader, tmp_path):
    def crash_on_zeros(path):
        with open(path, "rb") as file:
            return file.read(1) == b"\0" and support.FAULTS["segv"]()

    def make():
        return DataLoader(dataset, 4, num_workers=1, quarantine_dir=tmp_path / "q")

    def overwrite(data):
        file.write_bytes(data)
        os.utime(file, ns=(0, 10**18))

    dataset = Pictures(tmp_path, crash_on_zeros if fault == "segv" else robustload.read_image)
    dataset.sample_path, file = dataset.paths.__getitem__, tmp_path / "3.jpg"
    overwrite(bytes(len(jpeg())))
    assert 3 not in ids(loader := make())
    assert [entry["keep_out"] for entry in records(tmp_path / "q", "entries")] == [True]
    overwrite(jpeg())
    assert ids(loader if same_loader else make()) == list(range(8))
    assert records(tmp_path / "q", "entries") == []


def test_a_mixups_corrupt_partner_is_not_tied_to_the_sample_that_drew_it(tmp_path):
    class Mixup(Pictures):
        def __getitem__(self, index):
            self.read(self.paths[7 if random.random() < 0.5 else index])
            return 0, index

    support.seed_all(0)
    dataset = Mixup(tmp_path)
    (tmp_path / "7.jpg").write_text("no image")
    loader = DataLoader(dataset, 7, sampler=range(7), max_bad=None)
    epochs = [ids(loader) for _ in range(30)]
    assert loader.fault_counts["skipped"] > 10
    assert {index for epoch in epochs[-5:] for index in epoch} == set(range(7))
    assert {fault.path for fault in loader.faults} == {dataset.paths[7]}


def test_a_scans_entry_does_not_keep_out_what_the_users_reader_accepts(tmp_path, monkeypatch):
    dataset = Pictures(tmp_path, lambda path: Image.open(path).load())
    (tmp_path / "3.jpg").write_bytes(jpeg()[:2000])
    status = os.stat(path := dataset.paths[3])
    facts = ("error", "skipped", "truncated")
    entry = Entry(path, status.st_size, status.st_mtime_ns, *facts, keep_out=True, scanned=True)
    Quarantine(tmp_path / "q").add(entry)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert ids(DataLoader(dataset, 4, quarantine_dir=tmp_path / "q")) == list(range(8))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    assert 3 not in ids(DataLoader(dataset, 4, quarantine_dir=tmp_path / "q"))


def flac():
    soundfile = pytest.importorskip("soundfile")
    noise = np.random.default_rng(0).uniform(-1, 1, 20000)
    return lambda path: soundfile.write(path, noise, 8000), soundfile.read


def h5():
    h5py = pytest.importorskip("h5py")

    def write(path):
        with h5py.File(path, "w") as file:
            file["x"] = np.arange(20000)

    def read(path):
        with h5py.File(path) as file:
            return file["x"][:]

    return write, read


def mp4():
    av = pytest.importorskip("av")

    def write(path):
        with av.open(path, "w") as video:
            stream = video.add_stream("mpeg4", rate=5, width=64, height=64)
            frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), format="rgb24")
            video.mux([*stream.encode(frame), *stream.encode()])

    def read(path):
        with av.open(path) as video:
            return list(video.decode(video=0))

    return write, read


@pytest.mark.parametrize("kind", [h5, mp4])
def test_a_line_of_a_cython_library_is_not_taken_for_the_users(kind, tmp_path):
    (tmp_path / "bad").write_bytes(b"junk")
    with pytest.raises((OSError, ValueError)) as raised:
        kind()[1](str(tmp_path / "bad"))
    stack = "".join(traceback.format_exception(raised.value))
    assert users_line(raised.value).startswith(__file__) and user_line(stack).startswith(__file__)


@pytest.mark.parametrize("kind", [flac, h5, mp4])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b""])
def test_a_sound_text_is_not_blamed_for_the_file_that_a_c_library_fails_on(kind, damage, tmp_path):
    write, read = kind()
    for number in range(16):
        (tmp_path / f"{number}.txt").write_text(str(number))
        write(str(tmp_path / f"{number}.{kind.__name__}"))
    bad = tmp_path / f"13.{kind.__name__}"
    bad.write_bytes(damage(bad.read_bytes()))

    class Transcribed(support.Clean):
        def __getitem__(self, index):
            label = int((tmp_path / f"{index}.txt").read_text())
            read(str(tmp_path / f"{index}.{kind.__name__}"))
            return 0, label

    loader = DataLoader(Transcribed(16), 4, num_workers=1, quarantine_dir=tmp_path / "q")
    assert len(ids(loader)) == 15
    (fault,) = loader.faults
    if fault.path is None:
        assert str(bad) in fault.candidates
        assert "sample_path" in fault.message
        (record,) = records(tmp_path / "q", "samples")
        assert (record["index"], record["candidates"]) == (13, list(fault.candidates))
    else:
        assert fault.path == str(bad)


def test_the_only_file_that_a_sample_read_is_named(tmp_path):
    class Parsed(support.Files):
        def __getitem__(self, index):
            return np.load(self.paths[index]), index

    paths = [tmp_path / f"{number}.npy" for number in range(12)]
    for path in paths:
        np.save(path, np.zeros(2))
    paths[5].write_bytes(b"")
    loader = DataLoader(Parsed(paths), 4, num_workers=1)
    list(loader)
    assert [fault.candidates for fault in loader.faults] == [(str(paths[5]),)]


def test_a_later_epoch_reads_only_the_entries_that_are_new(tmp_path, monkeypatch):
    dataset, quarantine = Pictures(tmp_path), Quarantine(tmp_path / "q")

    def add(index):
        status = os.stat(path := dataset.paths[index])
        quarantine.add(Entry(path, status.st_size, status.st_mtime_ns, "error", "", "bad", True))

    add(1), add(2)
    loader = DataLoader(dataset, 4, quarantine_dir=tmp_path / "q", max_bad=None)
    assert ids(loader) == [0, 3, 4, 5, 6, 7]
    add(3), quarantine.file_for(dataset.paths[1]).unlink()
    read, real = [], json.loads
    monkeypatch.setattr(json, "loads", lambda data: read.append(data) or real(data))
    assert torch.cat([batch[1] for batch in loader]).tolist() == [0, 1, 4, 5, 6, 7]
    assert len(read) == 1


@pytest.mark.parametrize("fault", ["undecodable", "segv"])
def test_a_loss_does_not_stick_to_its_index_when_the_dataset_shuffles_itself(fault, tmp_path):
    class Shuffling(Pictures):
        def __getitem__(self, index):
            path = self.paths[index]
            if path.endswith("3.jpg"):
                support.FAULTS["segv"]() if fault == "segv" else self.read(path)
            return 0, int(path[-5])

    dataset = Shuffling(tmp_path)
    (tmp_path / "3.jpg").write_text("no image")
    loader = DataLoader(dataset, 4, num_workers=1, on_error="skip")
    for _ in range(2):
        assert sorted(ids(loader)) == [0, 1, 2, 4, 5, 6, 7]
        dataset.paths.reverse()


def test_a_finished_batch_that_crashes_only_when_whole_stops_the_run():
    class Table(support.Clean):
        def __getitems__(self, indices):
            return support.FAULTS["segv"]() if len(indices) > 1 else torch.tensor(indices)

    with pytest.raises(robustload.LoadError, match="__getitems__"):
        list(DataLoader(Table(8), 4, num_workers=1, collate_fn=torch.as_tensor))
