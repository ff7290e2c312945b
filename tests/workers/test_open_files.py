"""A file that is opened in `__init__` gives every worker the right records."""

import gzip
import io
import pickle
import tarfile
import tempfile
import zipfile

import h5py
import lmdb
import numpy as np
import pytest
import torch
from support.workers import NEW_PROCESS, needs_fork

from robustload import DataLoader, RobustDataset
from robustload._workers.start import reopening

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
COUNT, SIZE = 120, 12000


def record(index):
    return (b"%7d\n" % index) * (SIZE // 8)


def plain(path, opener=open, mode="rb"):
    with opener(path, "wb") as file:
        file.writelines(map(record, range(COUNT)))

    def read(file, index):
        file.seek(index * SIZE)
        return file.read(SIZE)

    return opener(path, mode), read


def text(path):
    plain(path)[0].close()
    return open(path), lambda file, index: (file.seek(index * SIZE), file.read(SIZE).encode())[1]


def zip_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(COUNT):
            archive.writestr(str(index), record(index))
    return zipfile.ZipFile(path), lambda archive, index: archive.read(str(index))


def tar_archive(path, mode="w"):
    with tarfile.open(path, mode) as archive:
        for index in range(COUNT):
            member = tarfile.TarInfo(str(index))
            member.size = SIZE
            archive.addfile(member, io.BytesIO(record(index)))
    return tarfile.open(path), lambda archive, index: archive.extractfile(str(index)).read()


def npz(path):
    with open(path, "wb") as file:
        np.savez(file, **{str(i): np.frombuffer(record(i), np.uint8) for i in range(COUNT)})
    return np.load(path), lambda arrays, index: arrays[str(index)].tobytes()


def hdf5(path):
    with h5py.File(path, "w") as file:
        file["rows"] = [np.frombuffer(record(index), np.uint8) for index in range(COUNT)]
    return h5py.File(path, "r")["rows"], lambda rows, index: rows[index].tobytes()


def database(path):
    with lmdb.open(str(path)) as env, env.begin(write=True) as transaction:
        for index in range(COUNT):
            transaction.put(b"%d" % index, record(index))

    def read(env, index):
        with env.begin() as transaction:
            return transaction.get(b"%d" % index)

    return lmdb.open(str(path), readonly=True), read


def deleted(path):
    opened = plain(path)
    path.unlink()
    return opened


ANYWHERE = {
    "plain": plain,
    "text": text,
    "gzip": lambda path: plain(path, gzip.open),
    "zip": zip_archive,
    "tar": tar_archive,
    "tar.gz": lambda path: tar_archive(path, "w:gz"),
    "npz": npz,
    "h5py": hdf5,
}
ONLY_FORKED = {
    "lmdb": database,
    "deleted": deleted,
    "read and write": lambda path: plain(path, mode="r+b"),
}


class Records:
    def __init__(self, source, read):
        self.source, self.read = source, read
        assert self[1]  # which leaves a buffer that expects its position

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.read(self.source, index) == record(index)


def assert_all_right(dataset, **arguments):
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=3, retries=0, **arguments)
    assert torch.cat(list(loader)).tolist() == [True] * COUNT
    assert loader.faults == []
    assert dataset[2]


@pytest.mark.slow
@needs_fork
@pytest.mark.parametrize("kind", [*ANYWHERE, *ONLY_FORKED])
def test_each_forked_worker_has_its_own_position(kind, tmp_path, caplog):
    dataset = Records(*(ANYWHERE | ONLY_FORKED)[kind](tmp_path / "data"))
    assert_all_right(dataset, multiprocessing_context="fork")
    assert caplog.messages == []


@pytest.mark.slow
def test_a_new_process_opens_the_files_again(tmp_path):
    parts = [Records(*make(tmp_path / name)) for name, make in ANYWHERE.items()]
    dataset = Records(parts, lambda parts, i: all(part[i] for part in parts) and record(i))
    assert_all_right(dataset, multiprocessing_context=NEW_PROCESS, persistent_workers=True)


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
@pytest.mark.parametrize("lines_read", [0, 1, 9])
def test_a_text_file_is_opened_again_as_it_was(newline, lines_read, tmp_path):
    (tmp_path / "lines").write_bytes("é\r\nb\rc\n\n".encode("cp1252"))
    with open(tmp_path / "lines", encoding="cp1252", newline=newline) as file:
        for _ in range(lines_read):
            file.readline()
        pickler = type("Pickler", (pickle.Pickler,), {})(data := io.BytesIO())
        type(pickler).reducer_override = staticmethod(reopening.reduce)
        pickler.dump(file)
        with pickle.loads(data.getvalue()) as copy:
            assert copy.readlines() == file.readlines()
            assert (copy.seek(0), copy.readlines()) == (file.seek(0), file.readlines())


@needs_fork
def test_a_robust_dataset_gives_torchs_workers_their_own_positions(tmp_path):
    file, _ = plain(tmp_path / "data", lambda path, mode: open(path, mode, buffering=0))  # noqa: SIM115
    file.seek(5)
    dataset = RobustDataset(Records(file, lambda file, i: (file.read(1), record(i))[1]))
    list(torch.utils.data.DataLoader(dataset, 10, num_workers=2, multiprocessing_context="fork"))
    assert file.tell() == 6


@needs_fork
@pytest.mark.parametrize("mode", ["wb", "w+b", "a+b"])
def test_a_log_that_the_workers_write_loses_nothing(mode, tmp_path, caplog):
    with open(tmp_path / "log", mode, buffering=0) as log:
        dataset = Records(log, lambda log, index: log.write(b".") and record(index))
        list(DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork"))
    assert (tmp_path / "log").stat().st_size == 1 + COUNT


@needs_fork
def test_a_file_that_may_be_a_log_or_a_store_is_named(caplog):
    with tempfile.TemporaryFile() as spool:
        spool.write(b"records")
        spool.flush()
        dataset = Records(spool, lambda _, index: record(index))
        list(DataLoader(dataset, 60, num_workers=2, multiprocessing_context="fork"))
    (warning,) = caplog.messages
    assert "dataset.source is open for writing too" in warning
