"""The policy's decisions about fork, spares and growing workers."""

import pytest

from robustload._faults import policy
from robustload._faults.policy import Failure, Growth, Rules
from robustload._platform import MemoryRoom

MB, GB = 2**20, 2**30


def hang(step, spawned=None, forked=True, position=0):
    return Failure("hang", step, position, forked=forked, spawned=spawned)


@pytest.mark.parametrize(
    ("fork", "exits", "decision"),
    [
        ("default", [hang("sample")], policy.TrySpawned()),
        ("default", [hang("sample", "loads")], policy.TryForked()),
        ("default", [hang("suspect", "loads")], policy.LeaveFork()),
        ("default", [hang("sample", "hangs")], policy.TryAlone()),
        ("default", [hang("sample", "unknown")], policy.TryAlone()),
        ("default", [hang("sample", "loads"), hang("sample")], policy.TryAlone(keep=True)),
        ("default", [hang("suspect", forked=False)], policy.Drop()),
        ("default", [Failure("crash", "sample", forked=True)], policy.TryAlone()),
        ("default", [Failure("crash", "suspect", forked=True, spawned="loads")], policy.Drop()),
        ("default", [hang("collate")], policy.Retry()),
        ("default", [hang("collate"), hang("collate")], policy.TrySpawned()),
        ("default", [hang("collate"), hang("collate", "loads")], policy.LeaveFork()),
        ("default", [hang("stream"), hang("stream", position=1)], policy.Retry()),
        ("default", [hang("stream"), hang("stream")], policy.TrySpawned()),
        ("default", [hang("stream"), hang("stream", "unknown")], policy.Stop("same place")),
        ("left", [hang("sample")], policy.Retry()),
        ("left", [hang("suspect")], policy.Retry()),
        ("left", [hang("sample", "loads")], policy.LeaveFork()),
        ("left", [hang("sample", forked=False)], policy.TryAlone()),
        ("settled", [hang("sample")], policy.TryAlone()),
    ],
)
def test_fork_is_left_only_on_evidence(fork, exits, decision):
    assert policy.decide(exits, Rules(fork=fork)) == decision


@pytest.mark.parametrize(
    ("limit", "seconds", "expected"), [(120, 0.01, 3), (120, 2, 20), (1, 2, 1)]
)
def test_the_forked_trial_gets_a_short_time(limit, seconds, expected):
    assert policy.forked_timeout(limit, seconds) == expected


def growth(grown, free=8 * GB, copied=0, step=0):
    return Growth(50 * MB + grown, 50 * MB, copied, step, MemoryRoom(10 * GB, free))


@pytest.mark.parametrize(
    ("measured", "limit", "decision"),
    [
        (growth(100 * MB), 200 * MB, None),
        (growth(151 * MB), 200 * MB, policy.Replace()),
        (growth(1 * MB), 10 * MB, policy.Warn("low limit")),
        (growth(20 * MB), 10 * MB, policy.Replace()),
        (growth(4 * GB, free=4 * GB), "auto", None),
        (growth(4 * GB, free=4 * GB, step=700 * MB), "auto", policy.Replace()),
        (growth(1 * GB, free=1 * GB), "auto", policy.Replace()),
        (growth(50 * MB, free=1 * GB), "auto", None),
        (growth(50 * MB, free=100 * MB), "auto", policy.Replace()),
        (growth(1 * MB, free=0), "auto", None),
        (growth(40 * MB, copied=40 * MB), "auto", policy.Warn("copying")),
    ],
)
def test_a_worker_is_replaced_once_it_has_grown_past_what_there_is(measured, limit, decision):
    assert policy.after_growth(measured, limit, 2, restorable=True) == decision
    otherwise = policy.Warn("too large") if decision == policy.Replace() else decision
    assert policy.after_growth(measured, limit, 2, restorable=False) == otherwise


@pytest.mark.parametrize(("free", "count"), [(1 * GB, 0), (3 * GB, 1), (9 * GB, 8)])
def test_spares_take_only_a_part_of_the_free_memory(free, count):
    assert policy.affordable_spares(MemoryRoom(10 * GB, free), 300 * MB) == count
