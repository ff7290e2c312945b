"""The loader's main promises, with as few starts of a worker as will show them."""

import itertools
import os

import numpy as np
import pytest
import torch
from support import cli, system
from support import loader as support
from support.loader import Clean, Faulty, NamedFiles, assert_same, ids, records, seed_all
from support.photos import Photos
from support.system import OWN_CONSOLE, start_script

from robustload import DataLoader, LoadError, RobustDataset

pytestmark = pytest.mark.slow


def test_the_batches_are_torchs_come_in_recycled_buffers_and_resume():
    def loader(kind):  # persistent, so that no process is started ahead
        seed_all(0)
        return kind(Clean(240, "large"), 4, shuffle=True, num_workers=1, persistent_workers=True)

    theirs, first = list(loader(torch.utils.data.DataLoader)), loader(DataLoader)
    batches, addresses = iter(first), set()
    kept = next(batches)
    for own, other in zip(itertools.islice(batches, 49), theirs[1:50], strict=True):
        assert_same(own, other)
        assert not own[0].untyped_storage().resizable()  # it lies in a shared buffer
        addresses.add(own[0].data_ptr())
    assert len(addresses) < 10
    state, second = first.state_dict(), loader(DataLoader)
    del batches, first
    second.load_state_dict(state)
    assert_same([kept, *second], [theirs[0], *theirs[50:]])


def test_a_file_that_crashes_its_worker_is_reported_and_kept_out(tmp_path):
    paths = support.write_files(tmp_path / "Données Ж", 12, {5: "segv"})
    quarantine, good = tmp_path / "карантин", [index for index in range(12) if index != 5]
    options = {"num_workers": 1, "persistent_workers": True, "quarantine_dir": quarantine}
    loader = DataLoader(NamedFiles(paths), 4, **options)
    assert ids(loader) == good
    (fault,) = loader.faults
    assert (fault.kind, fault.path) == ("crash", str(paths[5]))
    assert system.SEGFAULT in fault.message
    report = records(quarantine, "crashes")[0]
    assert report["signal"] == system.SEGFAULT
    assert "in segfault" in report["traceback"] and "last words" in report["stderr"]
    assert system.SEGFAULT in cli.run("report", quarantine).out

    def respelled(path):
        if system.WINDOWS:
            return str(path).swapcase().replace("\\", "/")
        return os.path.join(path.parent, ".", path.name)

    dataset = NamedFiles(map(respelled, paths))
    loader = DataLoader(dataset, 4, quarantine_dir=quarantine)
    assert ids(loader) == good
    assert "in quarantine" in loader.faults[0].message
    assert cli.run("release", quarantine, respelled(paths[5])).status == 0
    assert records(quarantine, "entries") == []


def test_an_isolated_hang_that_holds_the_gil_costs_no_sample(tmp_path):
    dataset = Faulty(12, "hang_gil", (5,), times=1, folder=tmp_path)
    loader = DataLoader(dataset, 4, isolate=True, sample_timeout=2)
    assert ids(loader) == list(range(12))
    assert [(fault.index, fault.kind) for fault in loader.faults] == [(5, "hang")]
    if system.WINDOWS:  # elsewhere this hang blocks the signal that asks for the stack
        assert "in hang_with_the_gil" in loader.faults[0].message


def test_a_robust_dataset_rescues_one_image_and_replaces_another_in_its_child(tmp_path):
    files = {f"фото {number}.png": cli.encoded(cli.pixels(number)) for number in range(8)}
    names = list(files)
    files[names[2]] = files[names[2]][:29] + b"\0\0\0\0" + files[names[2]][33:]  # IHDR's checksum
    files[names[5]] = cli.cut(files[names[5]])
    paths = [cli.write(tmp_path, files) / name for name in names]
    dataset = RobustDataset(Photos(paths), isolate=True)
    images, indices = next(iter(torch.utils.data.DataLoader(dataset, 8)))
    assert indices[2] == 2 and indices[5] != 5
    assert np.array_equal(images, [cli.pixels(index) for index in indices.tolist()])
    assert [(fault.action, fault.path) for fault in dataset.faults] == [
        ("rescued", str(paths[2])),
        ("replaced", str(paths[5])),
    ]


def test_a_worker_fills_the_cache_in_memory_and_reads_it(tmp_path):
    cli.write(tmp_path, {f"фото {number}.png": cli.pixels(number) for number in range(4)})
    dataset = Photos(sorted(tmp_path.iterdir()))
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True, cache=True)
    assert_same([list(loader), list(loader)], [list(torch.utils.data.DataLoader(dataset, 2))] * 2)
    assert (loader.stats.cache_hits, loader.stats.cache_misses) == (4, 0)


def test_ctrl_c_ends_a_waiting_loop_with_one_traceback(tmp_path):
    script = """
        import threading
        from support import loader, system
        from robustload import DataLoader

        if __name__ == "__main__":
            dataset = loader.Faulty(8, "hang", (1,))
            batches = iter(DataLoader(dataset, num_workers=1, persistent_workers=True))
            next(batches)
            threading.Timer(0.5, system.press_ctrl_c).start()
            try:
                next(batches)
            finally:
                print("interrupted")
    """
    out, err = start_script(tmp_path, script, **OWN_CONSOLE).communicate()
    assert out == "interrupted\n"
    assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n"), err
    assert "robustload:" not in err


class _NoPagingFile(Clean):
    def __getitem__(self, index):
        raise OSError(None, "The paging file is too small", None, 1455)


@pytest.mark.needs("windows")
def test_error_1455_is_explained_and_no_sample_is_blamed(tmp_path):
    with pytest.raises(Exception, match="enlarge the paging file"):
        list(DataLoader(_NoPagingFile(40), 4, quarantine_dir=tmp_path))
    assert records(tmp_path, "entries") == []


@pytest.mark.needs("windows")
def test_error_1455_is_explained_where_a_worker_cannot_import_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import ctypes; raise ctypes.WinError(1455)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LoadError, match=r"(?s)WinError 1455.*enlarge the paging file"):
        list(DataLoader(Clean(4), num_workers=1))
