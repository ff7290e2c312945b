"""A worker that grows is replaced between batches, and the batches stay the same."""

import sys
import time

import numpy as np
import pytest
from support.loader import Clean, CleanStream, assert_same, records, seed_all
from support.workers import NEW_PROCESS, memory_limit, run_script
from torch.utils import data

from robustload import DataLoader, RobustDataset, _platform

pytestmark = pytest.mark.slow

MB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and Linux's figures")


def leak():
    time.sleep(0.003)  # the watch looks at most every 5 ms
    return np.ones(3 * MB, np.uint8)


class Leaking(Clean):
    def __init__(self, length):
        super().__init__(length, "large")
        self.cache = []

    def __getitem__(self, index):
        self.cache.append(leak())
        return super().__getitem__(index)


def epochs(loader):
    seed_all(0)
    return [list(loader), list(loader)]


def growth_warnings(caplog):
    return [message for message in caplog.messages if message.startswith("robustload: a worker")]


@linux
@pytest.mark.parametrize(
    "how",
    [
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": NEW_PROCESS},
        {"isolate": True},
    ],
    ids=str,
)
def test_a_leaking_worker_is_replaced_counted_and_explained_once(how, tmp_path, caplog):
    arguments = {"batch_size": 2, "shuffle": True, **how}
    loader = DataLoader(
        Leaking(32), max_worker_memory=24 * MB, max_bad=0, quarantine_dir=tmp_path, **arguments
    )
    arguments.pop("isolate", None), arguments.pop("multiprocessing_context", None)
    assert_same(epochs(loader), epochs(data.DataLoader(Clean(32, "large"), **arguments)))
    assert {(fault.cause, fault.action) for fault in loader.faults} == {("memory", "retried")}
    assert 2 <= loader.fault_counts["retried"] <= 16
    assert records(tmp_path, "crashes") == []
    (warning,) = growth_warnings(caplog)
    assert "dataset.cache has gained" in warning


@linux
def test_an_isolated_dataset_replaces_its_child_too():
    dataset = RobustDataset(Leaking(20), isolate=True, max_worker_memory=24 * MB)
    assert [dataset[index][1] for index in range(20)] == list(range(20))
    assert dataset.fault_counts["retried"] >= 1


@linux
def test_no_container_is_blamed_for_a_leak_elsewhere(caplog):
    class Hidden(Clean):
        def __getitem__(self, index):
            self.seen.append(index)
            np.__dict__[f"kept_{index}"] = leak()
            return index

    dataset = Hidden(20)
    dataset.seen = []
    list(DataLoader(dataset, num_workers=1, max_worker_memory=24 * MB))
    assert "has gained" not in growth_warnings(caplog)[0]


@pytest.mark.parametrize("limit", [None, "auto"])
def test_nothing_is_replaced_without_a_limit_or_while_memory_is_ample(limit, caplog):
    if _platform.memory_room().free < 6 * 2**30:
        pytest.skip("memory is not ample here")
    loader = DataLoader(Leaking(32), num_workers=1, max_worker_memory=limit)
    assert (len(list(loader)), loader.faults, caplog.messages) == (32, [], [])


@linux
def test_a_limit_that_no_worker_can_keep_gets_a_warning_and_no_churn(caplog):
    loader = DataLoader(Clean(200), num_workers=1, max_worker_memory=4)
    assert (len(list(loader)), loader.faults) == (200, [])
    assert "The limit is in bytes" in caplog.text


@pytest.mark.parametrize("limit", ["2GB", 0, -1, True, float("nan")])
def test_a_limit_that_is_no_number_of_bytes_is_refused(limit):
    with pytest.raises(ValueError, match="number of bytes"):
        DataLoader([1], max_worker_memory=limit)


class LeakingStream(CleanStream):
    def __iter__(self):
        self.cache = []
        for sample in super().__iter__():
            self.cache.append(leak())
            yield sample


class WithOnlyAnEpoch(LeakingStream):
    def state_dict(self):
        return {"epoch": 0}

    def load_state_dict(self, state):
        pass


class WithAPosition(CleanStream):
    position = 0

    def __iter__(self):
        self.cache = []
        while self.position < self.length:
            self.cache.append(leak())
            self.position += 1
            yield Clean(self.length)[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@linux
@pytest.mark.parametrize("kind", [LeakingStream, WithOnlyAnEpoch, WithAPosition])
def test_a_stream_is_replaced_only_if_its_state_holds_its_position(kind, caplog):
    loader = DataLoader(kind(20), 2, num_workers=1, max_worker_memory=24 * MB)
    assert_same(epochs(loader), epochs(data.DataLoader(CleanStream(20), 2, num_workers=1)))
    (warning,) = growth_warnings(caplog)
    assert bool(loader.faults) == ("is not replaced" not in warning) == (kind is WithAPosition)


UNDER_A_LIMIT = """
import json
import numpy as np
from robustload import DataLoader, _platform

class Leaks(list):
    cache = []

    def __getitem__(self, index):
        self.cache.append(np.ones(2**18, np.uint8))
        return 1

class Paths:
    def __init__(self):
        self.paths = [f"/data/{number:03300d}.jpg" for number in range(50_000)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return int(self.paths[index].endswith("jpg"))

def run(dataset, size):
    ballast = np.ones(_platform.memory_room().free - 280 * 2**20, np.uint8)
    loader = DataLoader(dataset, size, shuffle=True, num_workers=2, multiprocessing_context="fork")
    return sum(batch.sum().item() for batch in loader), {fault.cause for fault in loader.faults}

assert run(Leaks(range(1600)), 16) == (1600, {"memory"})
assert run(Paths(), 500) == (50_000, {"memory"})
print(json.dumps(_platform.limits()))
"""


def test_a_leak_and_a_long_list_finish_under_a_real_limit(tmp_path):
    """Each run has 290 MB left. The leak takes 420 MB, and the copies of the list 330 MB."""
    with memory_limit(1024 * MB) as prefix:
        if prefix is None:
            pytest.skip("this process may not make a memory cgroup")
        (limit, _, kills), errors = run_script(tmp_path, UNDER_A_LIMIT, before=prefix)
    assert (limit, kills) == (1024 * MB, 0)
    assert errors.count("dataset.cache has gained") == 1
    assert errors.count("dataset.paths holds 50,000 Python objects") == 1


V1 = {
    "cgroup": "5:cpu:/\n4:memory:/docker/one/job\n0::/\n",
    "mount": "/docker/one {} rw - cgroup cgroup rw,memory",
    "names": ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control"),
    "no limit": str(2**63 - 4096),
    "stat": "inactive_file 1\ntotal_inactive_file 100\ntotal_active_file 50\n",
}
V2 = {
    "cgroup": "0::/job\n",
    "mount": "/ {} rw shared:4 - cgroup2 cgroup2 rw",
    "names": ("memory.max", "memory.current", "memory.events"),
    "no limit": "max",
    "stat": "anon 7\ninactive_file 100\nactive_file 50\n",
}


@linux
@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize("limited", ["job", "."])
def test_the_limit_is_that_of_the_own_cgroup_or_one_above(version, limited, tmp_path, monkeypatch):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(version["cgroup"])
    mount = version["mount"].format(tmp_path / "cgroup")
    (tmp_path / "proc/self/mountinfo").write_text(f"1 0 0:1 / / rw - ext4 a rw\n2 1 0:2 {mount}\n")
    for name in (".", "job"):
        (folder := tmp_path / "cgroup" / name).mkdir()
        texts = ("1000", "700") if name == limited else (version["no limit"], "1")
        for file, text in zip(version["names"], (*texts, "oom_kill 3\n"), strict=True):
            (folder / file).write_text(text)
        (folder / "memory.stat").write_text(version["stat"])
    monkeypatch.setattr(sys.modules["robustload._platform.cgroups"], "_PROC", tmp_path / "proc")
    assert (_platform.limits(), _platform.memory_room()) == ((1000, 700, 3), (1000, 450))
