"""`install`, with torch's own loader and subclasses of it."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support.frameworks import (
    BOTH_LOST,
    CORRUPT,
    COUNT,
    GOOD,
    Pictures,
    flat,
    lost,
    numbers,
    with_noise,
    write_pictures,
)
from support.loader import records
from torch.utils.data import DataLoader

import robustload

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.fixture
def faulty(tmp_path):
    return Pictures(write_pictures(tmp_path / "pictures"))


@pytest.fixture
def corrupt(faulty):
    return Pictures(faulty.paths, segfault=None)


@pytest.mark.slow
def test_a_loader_made_earlier_is_protected_with_the_options(faulty, tmp_path):
    loader, heard = DataLoader(faulty, 4), []
    options = {"isolate": True, "quarantine_dir": tmp_path / "q", "on_fault": heard.append}
    with robustload.install(on_error="skip", **options) as installed:
        for batch in loader:
            assert list(loader.last_batch.indices) == numbers(batch)
        assert flat(info.indices for info in loader.recent_batches) == sorted(GOOD)
    assert lost(installed.faults) == BOTH_LOST
    assert (heard, installed.fault_counts["skipped"]) == (installed.faults, 2)
    assert [len(records(tmp_path / "q", kind)) for kind in ("entries", "samples")] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
def test_clean_data_gives_torchs_batches(tmp_path, workers):
    data = Pictures(write_pictures(tmp_path / "clean", corrupt=()), segfault=None)

    def two_epochs():
        torch.manual_seed(0)
        loader = DataLoader(data, 5, shuffle=True, **workers)
        return [with_noise(batch) for _ in range(2) for batch in loader], torch.rand(())

    with robustload.install():
        ours = two_epochs()
    assert ours == two_epochs()


@pytest.mark.slow
def test_persistent_workers_follow_install_and_uninstall():
    data = [1.0, float("nan"), 2.0, 3.0]
    loader = DataLoader(data, num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert len(list(loader)) == 4
        with robustload.install(check_finite=True, on_error="skip"):
            assert len(list(loader)) == 3


def test_uninstall_leaves_torchs_classes_as_they_were():
    classes = DataLoader, torch.utils.data.dataloader._BaseDataLoaderIter
    before = [dict(vars(kind)) for kind in classes]
    first, second = robustload.install(), robustload.install()
    for installed in (first, second, first):
        installed.uninstall()
    assert [dict(vars(kind)) for kind in classes] == before


@pytest.mark.slow
def test_a_later_install_adds_to_an_earlier_one(faulty):
    with robustload.install(isolate=True, on_error="raise") as outer:
        with robustload.install(on_error="replace") as inner:
            assert len(flat(map(numbers, DataLoader(faulty, 4)))) == COUNT
        with pytest.raises(robustload.LoadError, match="SIGSEGV"):
            list(DataLoader(faulty, 4))
    assert outer.faults[: len(inner.faults)] == inner.faults != outer.faults


@pytest.mark.slow
def test_our_own_loader_keeps_its_options_and_takes_the_others(faulty, tmp_path):
    loader = robustload.DataLoader(faulty, 4, on_error="replace")
    with robustload.install(on_error="raise", isolate=True, quarantine_dir=tmp_path / "q") as one:
        assert len(flat(map(numbers, loader))) == COUNT
    assert lost(loader.faults) == lost(one.faults) == BOTH_LOST
    assert [len(records(tmp_path / "q", kind)) for kind in ("entries", "samples")] == [1, 1]


def test_a_subclass_keeps_its_own_attributes(corrupt):
    names = ("labels", "device", "cache", "stats", "faults", "last_batch", "_history")

    class Mixin:
        recent_batches = "mine"

    class Mine(DataLoader, Mixin):
        def __init__(self, data):
            super().__init__(data, batch_size=4)
            vars(self).update(dict.fromkeys(names, "mine"))

    with robustload.install(on_error="skip") as installed:
        loader = Mine(corrupt)
        assert len(flat(map(numbers, loader))) == COUNT - 1
        assert {getattr(loader, name) for name in (*names, "recent_batches")} == {"mine"}
        assert not any(
            hasattr(DataLoader(corrupt), name) for name in ("labels", "device", "cache", "faults")
        )
    assert list(lost(installed.faults)) == [CORRUPT]


@pytest.mark.slow
def test_a_subclass_that_keeps_one_iterator_for_ever_is_protected(faulty, caplog):
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
            self.iterator = super().__iter__()

        def __iter__(self):
            return (next(self.iterator) for _ in range(len(self.batch_sampler.sampler)))

    with robustload.install(max_bad=2):
        loader = Endless(faulty, 4, shuffle=True, num_workers=1)
        assert [set(flat(map(numbers, loader))) for _ in range(3)] == [GOOD] * 3
    assert "left alone" not in caplog.text


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return map(self.dataset.__getitem__, self.sampler)


@pytest.mark.parametrize("kind", ["own", "torchdata"])
def test_a_subclass_with_its_own_iterator_is_left_alone_with_one_warning(corrupt, kind, caplog):
    if kind == "torchdata":
        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    with robustload.install():
        for _ in range(2):
            with pytest.raises(OSError, match="truncated"):
                list(OwnIterator(corrupt) if kind == "own" else kind(corrupt))
    assert caplog.text.count("has an iterator or workers of its own") == 1


def test_a_protected_loader_is_pickled_and_copied_as_torchs_is():
    with robustload.install(on_fault=lambda fault: None):
        loader = DataLoader([1, 2, 3], 2)
        list(loader)
        pickled = pickle.dumps(loader)
        assert b"robustload." not in pickled
        for clone in (pickle.loads(pickled), copy.deepcopy(loader)):
            assert (clone.last_batch, len(list(clone))) == (None, 2)


@pytest.mark.slow
def test_a_loader_whose_collate_fn_is_its_own_method_can_be_freed():
    class Collating(DataLoader):
        def __init__(self):
            super().__init__([1], collate_fn=self.join)

        def join(self, samples):
            return samples

    with robustload.install():
        loader = Collating()
        assert list(loader) == [[1]]
        loader = weakref.ref(loader)
        gc.collect()
        assert loader() is None


def test_advice_names_install(corrupt):
    advice = r"increase robustload\.install\(max_bad=\.\.\.\)"
    with robustload.install(max_bad=0), pytest.raises(OSError, match=advice):
        list(DataLoader(corrupt))


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"caller": "x"}, {"max_bad": 2.5}])
def test_a_wrong_option_is_refused_and_installs_nothing(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        robustload.install(**options)
    assert not hasattr(DataLoader, "last_batch")
