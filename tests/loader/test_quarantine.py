import json
import multiprocessing
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
import torch
from support import loader as support
from support.loader import Files, NamedFiles, ids, records, write_files
from torch.utils.data import ConcatDataset, Subset

from robustload import DataLoader
from robustload._faults import crash_report, quarantine, store

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"


def epoch(dataset, directory, **arguments):
    loader = DataLoader(dataset, 4, num_workers=1, quarantine_dir=directory, **arguments)
    return sorted(ids(loader)), loader


@pytest.mark.parametrize("fault", ["segv", "hang"])
def test_a_deadly_file_is_remembered_by_name_until_it_is_mended(fault, tmp_path):
    paths, log = write_files(tmp_path / "my data", 12, {5: fault}), tmp_path / "log"
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    good = [index for index in range(12) if index != 5]
    assert epoch(NamedFiles(paths, log), tmp_path / "q", sample_timeout=1)[0] == good
    (entry,) = records(tmp_path / "q", "entries")
    assert (entry["format"], entry["path"], entry["keep_out"]) == (1, str(paths[5]), True)
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before

    log.unlink()
    reversed_ = NamedFiles(paths[::-1], log)
    delivered, loader = epoch(reversed_, tmp_path / "q", sample_timeout=1, on_error="skip")
    assert delivered == good
    assert not log.exists()
    assert [(f.index, f.path, f.action) for f in loader.faults] == [(6, str(paths[5]), "skipped")]

    paths[5].write_text("5")
    assert sorted(ids(loader)) == list(range(12))
    assert records(tmp_path / "q", "entries") == []


def test_a_crash_in_a_dataset_that_names_no_files_lists_those_that_it_opened(tmp_path):
    paths = write_files(tmp_path / "data", 12, {5: "segv"})
    (fault,) = epoch(Files(paths), tmp_path / "q")[1].faults
    assert (fault.path, fault.candidates) == (None, (str(paths[5]),))
    assert "sample_path" in fault.message
    assert records(tmp_path / "q", "entries") == []


@pytest.mark.parametrize("same_loader", [False, True])
def test_a_longer_timeout_gives_a_slow_file_another_try(same_loader, tmp_path):
    class Slow(NamedFiles):
        def __getitem__(self, index):
            time.sleep(1.2 * (index == 5))
            return super().__getitem__(index)

    dataset = Slow(write_files(tmp_path / "data", 12, {}))
    delivered, loader = epoch(dataset, tmp_path / "q", sample_timeout=0.5)
    assert 5 not in delivered
    assert [entry["keep_out"] for entry in records(tmp_path / "q", "entries")] == [True]
    loader.sample_timeout = 30
    assert 5 in (ids(loader) if same_loader else epoch(dataset, tmp_path / "q")[0])


def test_an_exception_is_recorded_but_tried_afresh_in_the_next_epoch_and_run(tmp_path):
    paths, log = write_files(tmp_path / "data", 12, {5: "exception"}), tmp_path / "log"
    _, loader = epoch(NamedFiles(paths, log), tmp_path / "q")
    (entry,) = records(tmp_path / "q", "entries")
    assert (entry["path"], entry["keep_out"]) == (str(paths[5]), False)
    assert "ValueError: bad sample" in entry["traceback"]
    log.unlink()
    list(loader)
    log.unlink()
    epoch(NamedFiles(paths, log), tmp_path / "q")
    assert log.exists()


def test_an_io_error_is_never_remembered(tmp_path):
    paths = write_files(tmp_path / "data", 12, {5: "eio"})
    assert len(epoch(NamedFiles(paths), tmp_path / "q")[0]) == 11
    assert records(tmp_path / "q", "entries") == []
    (record,) = records(tmp_path / "q", "samples")
    assert (record["cause"], record["candidates"]) == ("storage", [str(paths[5])])


def test_the_file_is_found_through_subset_and_concat(tmp_path):
    paths = write_files(tmp_path / "data", 12, {9: "segv"})
    joined = ConcatDataset([NamedFiles(paths[:6]), NamedFiles(paths[6:])])
    _, loader = epoch(Subset(joined, [11, 10, 9, 8, 1, 0]), tmp_path / "q")
    assert [(fault.index, fault.path) for fault in loader.faults] == [(2, str(paths[9]))]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("fault", ["segv", "exception"])
def test_a_file_that_good_samples_open_too_is_never_blamed(fault, named, tmp_path):
    shards = write_files(tmp_path / "data", 10, {})

    class Sharded(support.Faulty):
        def __getitem__(self, index):
            shards[index // 10].read_text()
            return super().__getitem__(index)

    if named:
        Sharded.sample_path = lambda self, index: shards[index // 10]
    delivered, loader = epoch(Sharded(100, fault, (40,)), tmp_path / "q")
    assert len(delivered) == 99
    assert [(fault.index, fault.path) for fault in loader.faults] == [(40, None)]
    assert records(tmp_path / "q", "entries") == []


def test_a_crash_report_has_all_that_a_fix_needs(tmp_path, capfd):
    paths = write_files(tmp_path / "data", 12, {5: "segv"})
    _, loader = epoch(NamedFiles(paths), tmp_path / "q", shuffle=True)
    (fault,) = loader.faults
    crash = json.loads(Path(fault.report).read_text())
    assert crash in records(tmp_path / "q", "crashes")
    expected = {"format": 1, "index": 5, "path": str(paths[5]), "signal": "SIGSEGV", "rank": 0}
    assert crash | expected | {"action": "replaced", "host": socket.gethostname()} == crash
    assert "in _segfault" in crash["traceback"]
    assert "in __getitem__" in crash["traceback"]
    assert "decoder: last words" in crash["stderr"]
    assert "decoder: last words" in capfd.readouterr().err
    assert crash["versions"]["torch"] == torch.__version__.split("+")[0]
    assert min(crash["memory"]["system_available"], crash["memory"]["worker_rss"]) > 2**20


@pytest.mark.parametrize(("fault", "signal"), [("exit0", None), ("hang", "SIGABRT")])
def test_a_plain_exit_and_a_hang_leave_their_stack_too(fault, signal, tmp_path):
    epoch(support.Faulty(8, fault, (5,)), tmp_path, sample_timeout=1)
    crashes = records(tmp_path, "crashes")
    assert [(crash["index"], crash["signal"]) for crash in crashes] == [(5, signal)] * 2
    assert all("in __getitem__" in crash["traceback"] for crash in crashes)


def test_the_directory_comes_from_the_environment_and_is_made_at_the_first_fault(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ROBUSTLOAD_QUARANTINE_DIR", str(tmp_path / "q"))
    epoch(support.Clean(8), None)
    assert not (tmp_path / "q").exists()
    epoch(support.Faulty(8, "abort", (5,)), None)
    assert records(tmp_path / "q", "crashes")


def test_a_directory_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    paths = write_files(tmp_path / "data", 12, {5: "segv", 7: "exception"})
    assert len(epoch(NamedFiles(paths), paths[0] / "q")[0]) == 10
    assert caplog.text.count("cannot write to the quarantine directory") == 1


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"format": 99}', '{"format": 1}', '{"format": 1, "path": 3}']
)
def test_a_damaged_or_newer_entry_is_named_and_passed_over(text, tmp_path, caplog):
    (tmp_path / "entries").mkdir()
    (tmp_path / "entries" / "odd.json").write_text(text)
    assert epoch(support.Clean(8), tmp_path)[0] == list(range(8))
    assert "odd.json" in caplog.text
    assert (tmp_path / "entries" / "odd.json").read_text() == text


def test_a_name_that_is_not_utf8_is_remembered(tmp_path):
    paths = write_files(tmp_path / "data", 8, {5: "segv"})
    paths[5] = paths[5].rename(os.fsdecode(os.fsencode(tmp_path) + b"/caf\xe9\n.txt"))
    epoch(NamedFiles(paths), tmp_path / "q")
    epoch(NamedFiles(paths), tmp_path / "q")
    assert [entry["path"] for entry in records(tmp_path / "q", "entries")] == [str(paths[5])]
    assert len(records(tmp_path / "q", "crashes")) == 2


def test_many_processes_share_one_directory(tmp_path):
    bad = dict.fromkeys(range(1, 120, 3), "exception") | {2: "segv"}
    paths = write_files(tmp_path / "data", 120, bad)
    arguments = (NamedFiles(paths), tmp_path / "q")
    fork = multiprocessing.get_context("fork")
    jobs = [fork.Process(target=epoch, args=arguments, kwargs={"max_bad": None}) for _ in range(5)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0] * 5
    assert len(os.listdir(tmp_path / "q" / "entries")) == len(bad)
    assert {entry["path"] for entry in records(tmp_path / "q", "entries")} == {
        str(paths[i]) for i in bad
    }


def test_an_entry_of_format_1_still_keeps_its_file_out(tmp_path):
    paths = write_files(tmp_path / "data", 8, {})
    entry = json.loads((FIXTURES / "entry-format-1.json").read_text())
    paths[5].write_text("0005")
    os.utime(paths[5], ns=(0, entry["mtime_ns"]))
    file = quarantine.Quarantine(tmp_path / "q").file_for(str(paths[5]))
    store.write_record(file, entry | {"path": str(paths[5])})
    assert epoch(NamedFiles(paths), tmp_path / "q")[0] == [0, 1, 2, 3, 4, 6, 7]


def test_a_crash_report_keeps_every_field_of_format_1(tmp_path):
    shutil.copy(FIXTURES / "crash-format-1.json", tmp_path)
    old = store.read_record(tmp_path / "crash-format-1.json", crash_report.FORMAT)
    epoch(support.Faulty(8, "segv", (5,)), tmp_path)
    assert old.keys() <= records(tmp_path, "crashes")[0].keys()
