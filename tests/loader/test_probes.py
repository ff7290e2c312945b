"""The loads that judge a fault change nothing, and mistake no augmentation for an edit."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from support import loader as support

from robustload import DataLoader, _platform

pytestmark = pytest.mark.needs("linux")
NOISE = np.random.default_rng(0)


class Steps:
    """Sample 13 fails, after its step, as often as `failures` says."""

    def __init__(self, step, failures=1000):
        self.step, self.failures = step, {13: failures}

    def __len__(self):
        return 100

    def __getitem__(self, index):
        value = self.step(index)
        if self.failures.get(index):
            self.failures[index] -= 1
            raise ConnectionResetError if self.failures[index] == 0 else OSError("damaged")
        return torch.tensor([float(index)]), index % 3, value


def loaded_by(step):
    """The samples that a validation pass gives, whose one loss makes the loader look at others."""
    loader = DataLoader(Steps(step), 8, retries=0, rescue=False)
    values = torch.cat([values for *_, values in loader]).tolist()
    assert loader.fault_counts == {"replaced": 1}
    return values[:13] + values[14:]


@pytest.mark.parametrize("mode", ["wb", "ab", "r+b"])
def test_a_file_that_the_dataset_holds_open_gets_only_the_real_loads(mode, tmp_path):
    (path := tmp_path / "log").touch()
    with open(path, mode, buffering=0) as file:
        loaded_by(lambda index: file.write(bytes([index])))
    assert path.read_bytes() == bytes(range(100))


def has_landlock():
    from robustload._platform.posix import sealing

    return sealing._libc.syscall(sealing._CREATE_RULESET, None, 0, 1) > 0


@pytest.mark.parametrize("writer", ["Python", "C"])
def test_a_cache_on_disk_is_filled_only_by_the_real_loads(writer, tmp_path):
    if writer == "C" and not has_landlock():
        pytest.skip("this kernel has no Landlock")

    def step(index):
        if not (existed := (path := tmp_path / f"{index}.pt").exists()) and writer == "C":
            torch.save(index, str(path))
        elif not existed:
            path.with_suffix(".part").write_text("cached")
            os.replace(path.with_suffix(".part"), path)
        return existed

    assert loaded_by(step) == [False] * 99


def test_shared_memory_gets_only_the_real_loads(tmp_path):
    tensor, count = torch.zeros(100).share_memory_(), multiprocessing.Value("i")
    mapped = np.memmap(tmp_path / "mapped", np.uint8, "w+", shape=100)

    def step(index):
        tensor[index] += 1
        mapped[index] += 1
        with count.get_lock():
            count.value += 1
        return 0

    loaded_by(step)
    assert (tensor.tolist(), mapped.tolist(), count.value) == ([1] * 100, [1] * 100, 100)


@pytest.mark.parametrize(
    "step",
    [lambda _: NOISE.random(), lambda _: np.random.default_rng().random()],
    ids=["a global generator", "a new generator"],
)
def test_an_augmentation_with_a_generator_of_its_own_does_not_cost_a_retry(step):
    loader = DataLoader(Steps(step, failures=1), 8, shuffle=True)
    list(loader)
    assert loader.fault_counts == {"retried": 1}


@pytest.mark.slow
def test_a_retry_that_no_probe_can_vouch_for_is_lost():
    boxes, process = [[10, 5] for _ in range(100)], os.getpid()

    def step(index):
        assert os.getpid() == process  # as with a connection that is not made anew
        boxes[index][1] += boxes[index][0]
        return boxes[index][1]

    loader = DataLoader(Steps(step, failures=1), 8, shuffle=True)
    assert {value for *_, values in loader for value in values.tolist()} == {15}
    assert "may have edited its data" in loader.faults[0].message


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pt", "npz"])
def test_a_damaged_partner_that_the_draws_pick_is_no_bug(suffix, tmp_path):
    paths = [tmp_path / f"{number}.{suffix}" for number in range(10)]
    for path in paths:
        torch.save(1, path) if suffix == "pt" else np.savez(path, x=1)
    os.truncate(paths[7], 20)
    read = torch.load if suffix == "pt" else lambda path: int(np.load(path)["x"])
    random.seed(0)
    loader = DataLoader(Steps(lambda _: read(random.choice(paths)), failures=0), 8, shuffle=True)
    assert len(list(loader)) == 13
    assert loader.fault_counts["retried"] > 3


@pytest.mark.timeout(30)
def test_without_fork_no_probe_loads_a_sample_that_is_known_to_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(_platform, "CAN_FORK", False)
    dataset = support.NamedFiles(support.write_files(tmp_path / "data", 12, {5: "segv"}))
    for _ in range(2):
        loader = DataLoader(dataset, 4, num_workers=1, quarantine_dir=tmp_path / "q")
        assert support.ids(loader) == [index for index in range(12) if index != 5]
    assert len(support.records(tmp_path / "q", "crashes")) == 2


def test_without_fork_probes_draw_afresh_so_that_a_random_label_is_no_dummy(monkeypatch):
    class Drawn(list):
        def __getitem__(self, index):
            return torch.ones(2) * (1 / (index - 4)), random.randrange(3)

    monkeypatch.setattr(_platform, "CAN_FORK", False)
    assert len(list(DataLoader(Drawn(range(40))))) == 40
