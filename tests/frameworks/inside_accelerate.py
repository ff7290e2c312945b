"""Accelerate, with as many processes as there are ranks."""

import contextlib
import copy
import pickle

import accelerate
import pytest
import torch
from support.frameworks import (
    BOTH_LOST,
    CORRUPT,
    COUNT,
    GOOD,
    RANKS,
    SEGFAULT,
    Pictures,
    Stream,
    flat,
    from_all_ranks,
    lost_on_any_rank,
    numbers,
    on_record,
    one_process,
    tiny_model,
    train,
    with_noise,
)
from torch.utils.data import BatchSampler, SequentialSampler

import robustload
from robustload import DataLoader
from robustload.integrations.accelerate import Accelerator


def accelerator(kind=Accelerator, **options):
    return kind(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options))


def test_every_process_takes_every_step_and_the_users_loader_has_the_faults(
    faulty, folder, stripped
):
    heard, quarantine = [], folder / "quarantine"
    loader = DataLoader(
        faulty, 3, True, num_workers=2, quarantine_dir=quarantine, on_fault=heard.append
    )
    model, prepared = accelerator().prepare(tiny_model(), loader)
    for _ in range(2):
        seen = train(prepared, model)
        assert from_all_ranks(len(seen)) == [len(prepared)] * RANKS
        assert set(flat(flat(from_all_ranks(seen)))) == GOOD
    assert lost_on_any_rank(loader.faults) == BOTH_LOST
    assert heard == loader.faults == prepared.faults
    assert len(on_record(quarantine)) == 2
    assert stripped() == []


@pytest.mark.parametrize("options", [{}, {"split_batches": True}, {"use_seedable_sampler": True}])
def test_clean_data_gives_the_batches_that_accelerate_gives(clean, options):
    def two_epochs(kind, loader_kind):
        torch.manual_seed(0)
        loader = accelerator(kind, **options).prepare(loader_kind(clean, 6, True, num_workers=1))
        return [with_noise(batch) for _ in range(2) for batch in loader]

    stock = two_epochs(accelerate.Accelerator, torch.utils.data.DataLoader)
    assert two_epochs(Accelerator, DataLoader) == stock


def test_skipping_the_first_batches_keeps_the_protection(faulty, stripped):
    ours = accelerator()
    loader = DataLoader(faulty, 2, isolate=True)
    prepared = ours.prepare(loader)
    seen = [numbers(batch) for batch in ours.skip_first_batches(prepared, 1)]
    assert len(seen) == len(prepared) - 1
    assert lost_on_any_rank(loader.faults) == BOTH_LOST
    assert stripped() == []


def test_a_stream_is_read_by_one_process_and_dealt_out_in_equal_steps(paths):
    loader = DataLoader(Stream(Pictures(paths, segfault=None)), 4, num_workers=1)
    model, prepared = accelerator(split_batches=True).prepare(tiny_model(), loader)
    seen = from_all_ranks(train(prepared, model))
    assert [len(steps) for steps in seen] == [COUNT // 4] * RANKS
    assert set(flat(flat(seen))) == set(range(COUNT)) - {CORRUPT}
    assert list(lost_on_any_rank(loader.faults)) == [CORRUPT]


def test_a_stateful_loader_resumes_from_accelerates_checkpoint(clean, folder):
    pytest.importorskip("torchdata")

    def start():
        torch.manual_seed(0)
        ours = accelerator(use_stateful_dataloader=True)
        return ours, ours.prepare(DataLoader(clean, 4, shuffle=True, num_workers=1))

    (ours, loader), seen = start(), []
    for batch in loader:
        seen.append(with_noise(batch))
        if len(seen) == 2:
            ours.save_state(folder / "saved")
            ours.wait_for_everyone()
    ours, loader = start()
    ours.load_state(folder / "saved")
    assert [with_noise(batch) for batch in loader] == seen[2:]


@one_process
def test_an_evaluation_counts_no_sample_twice(faulty):
    ours = accelerator()
    loader = ours.prepare(DataLoader(faulty, 5, num_workers=1))
    assert flat(numbers(ours.gather_for_metrics(batch)) for batch in loader) == sorted(GOOD)


@one_process
def test_torchs_own_loader_is_protected_too(faulty):
    batches = BatchSampler(SequentialSampler(faulty), 4, drop_last=False)
    plain = torch.utils.data.DataLoader(faulty, batch_sampler=batches, num_workers=1)
    loader = accelerator().prepare(plain)
    assert [n for place, n in enumerate(flat(map(numbers, loader))) if n == place] == sorted(GOOD)
    assert lost_on_any_rank(loader.faults) == BOTH_LOST


@one_process
def test_a_stripped_loader_gives_one_warning_with_the_line_that_keeps_it(clean, stripped):
    accelerator(accelerate.Accelerator).prepare(DataLoader(clean), DataLoader(clean))
    (message,) = stripped()
    assert "from robustload.integrations.accelerate import Accelerator" in message


@one_process
def test_accelerates_own_function_for_skipping_gives_the_warning(clean, stripped):
    prepared = accelerator().prepare(DataLoader(clean, timeout=0))
    assert (prepared.timeout, stripped()) == (0, [])
    accelerate.skip_first_batches(prepared, 1)
    (message,) = stripped()
    assert "skip_first_batches" in message


@pytest.mark.parametrize("protection", ["integration", "install", "install, our loader"])
def test_the_users_loader_and_the_prepared_one_know_the_batch_in_hand(faulty, protection, stripped):
    installs = protection != "integration"
    kind = torch.utils.data.DataLoader if protection == "install" else DataLoader
    with robustload.install() if installs else contextlib.nullcontext():
        loader = kind(faulty, 3, True, num_workers=1)
        ours = accelerator(accelerate.Accelerator if installs else Accelerator)
        prepared, seen = ours.prepare(loader), []
        for batches in (prepared, ours.skip_first_batches(prepared, 2)):
            for batch in batches:
                seen.append(numbers(batch))
                assert list(loader.last_batch.indices) == seen[-1]
                assert prepared.last_batch == loader.last_batch
        assert [list(info.indices) for info in loader.recent_batches] == seen
    assert stripped() == []


def test_under_install_a_stripped_loader_keeps_its_options_and_its_faults(faulty):
    with robustload.install() as installed:
        loader = DataLoader(faulty, 4, isolate=True)
        seen = flat(map(numbers, accelerator(accelerate.Accelerator).prepare(loader)))
    assert set(flat(from_all_ranks(seen))) == GOOD
    assert lost_on_any_rank(loader.faults)[SEGFAULT] == BOTH_LOST[SEGFAULT]
    assert installed.faults == loader.faults


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize("data", [Counting(), list(range(20))], ids=["stream", "map"])
@pytest.mark.parametrize("options", [{}, {"split_batches": True}], ids=["whole", "split"])
def test_a_resume_under_the_dispatcher_loses_nothing(process_group, data, options, caplog):
    pytest.importorskip("torchdata")
    ours = accelerator(use_stateful_dataloader=True, dispatch_batches=True, **options)

    def run(state=None):
        loader = ours.prepare(DataLoader(data, 2))
        if state is not None:
            loader.load_state_dict(state)
        return [(ours.gather(one).tolist(), copy.deepcopy(loader.state_dict())) for one in loader]

    steps, states = zip(*run(), strict=True)
    assert flat(steps) == list(range(20))
    for done, state in enumerate(states, 1):
        assert tuple(step for step, _ in run(state)) == (steps[done:] or steps)
    twice = run(run(states[0])[0][1])
    assert tuple(step for step, _ in twice) == steps[2:]
    assert "same samples" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"split_batches": True}], ids=["whole", "split"])
@pytest.mark.parametrize("size", [2, 6, 8, 12])
def test_last_batch_is_a_processs_own_slice_under_the_dispatcher(process_group, size, options):
    loader = DataLoader(list(range(21)), size)
    prepared, seen = accelerator(dispatch_batches=True, **options).prepare(loader), []
    for batch in prepared:
        seen.append(batch.tolist())
        assert list(loader.last_batch.indices) == seen[-1]
        assert [list(info.indices) for info in loader.recent_batches] == seen


def test_a_dispatched_stream_takes_no_vote_on_equal_steps(process_group):
    loader = DataLoader(Counting(), 2, equal_steps=True)
    for batch in accelerator().prepare(loader):
        assert list(loader.last_batch.indices) == batch.tolist()


@pytest.mark.parametrize("dispatch", [False, True])
def test_under_install_a_prepared_loader_is_still_pickled_and_later_left_to_torch(paths, dispatch):
    data = Pictures(paths, segfault=None)
    stock = accelerator(accelerate.Accelerator, dispatch_batches=dispatch)
    with robustload.install():
        prepared = stock.prepare(torch.utils.data.DataLoader(data, COUNT // RANKS))
        list(prepared)
        assert not hasattr(prepared.base_dataloader, "state_dict")  # or each batch would copy it
        assert len(pickle.loads(pickle.dumps(prepared))) == 1
    paths[CORRUPT] = paths[0]
    assert [len(numbers(stock.gather_for_metrics(batch))) for batch in prepared] == [COUNT]


def test_the_state_of_a_loader_that_accelerate_has_replaced_is_said_to_be_useless(clean, caplog):
    loader = DataLoader(clean, 4)
    list(accelerator().prepare(loader))
    assert loader.stats.samples == COUNT // RANKS
    loader.state_dict()
    assert "framework's own checkpoint" in caplog.text
