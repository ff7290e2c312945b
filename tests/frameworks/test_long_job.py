"""The job of docs/long-jobs.md under torchrun: hangs, segfaults, bad files, SIGTERM, a resume."""

import io
import itertools
import json
import os
import tarfile
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.frameworks import finish, flat, run, start
from torch.utils.data import DistributedSampler

JOB = Path(__file__).parent / "troubled_job.py"
EXAMPLE = Path(__file__).parents[2] / "examples" / "long_job.py"
COUNT, BATCH, HANGS, CRASHES = 240, 8, 1, 2
OPTIONS = ("data", "--classes=2", "--sample-timeout=2", "--collective-timeout=20")

pytestmark = pytest.mark.slow


def picture(number, mark=0):
    Image.new("RGB", (32, 32), (number, mark, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_folders(folder, marks, cut=()):
    """A picture's index in an `ImageFolder` is its number."""
    for number in range(COUNT):
        path = folder / "data" / str(2 * number // COUNT) / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, marks.get(number, 0))[: 50 if number in cut else None])


def what_the_ranks_did(folder):
    files = sorted(folder.glob("rank-*.json"))
    ranks = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    assert len({len(rank["steps"]) for rank in ranks}) == 1
    return flat(rank["steps"] for rank in ranks), flat(rank["faults"] for rank in ranks)


def preempted_and_resumed(folder, before, after):
    """Each run is given as its ranks and its workers. Returns the steps and the faults of both."""
    (folder / "pause").touch()
    job = start(folder, JOB, *OPTIONS, f"--workers={before[1]}", ranks=before[0])
    while job.poll() is None and len(list(folder.glob("paused-*"))) < before[0]:
        time.sleep(0.05)
    if job.poll() is None:
        job.terminate()
    output = finish(folder, job)[1]
    assert len(list(folder.glob("rank-*.json"))) == before[0], output
    early_steps, early_faults = what_the_ranks_did(folder)
    assert len(early_steps) == 6 * before[0]

    (folder / "pause").unlink()
    status, output = run(folder, JOB, *OPTIONS, f"--workers={after[1]}", ranks=after[0])
    assert status == 0, output
    steps, faults = what_the_ranks_did(folder)
    return early_steps + steps, early_faults + faults


def trained_in(epoch, steps):
    return Counter(flat(step["numbers"] for step in steps if step["epoch"] == epoch))


def losses_in(epoch, faults):
    gone = [fault for fault in faults if fault["action"] in ("replaced", "skipped")]
    return [fault for fault in gone if fault["epoch"] == epoch]


def test_a_job_resumes_on_other_ranks_and_workers_and_accounts_for_every_sample(tmp_path):
    order = list(DistributedSampler(range(COUNT), 1, 0))
    in_one_batch = order[2 * BATCH :: 2][:4]  # rank 0's second
    marks = dict.fromkeys([*in_one_batch, order[201]], HANGS)
    marks |= dict.fromkeys([order[33], order[98], order[150]], CRASHES)
    cut = order[7], order[170]
    write_folders(tmp_path, marks, cut)

    steps, faults = preempted_and_resumed(tmp_path, before=(2, 2), after=(3, 1))

    kinds = {HANGS: "hang", CRASHES: "crash"}
    bad = dict.fromkeys(cut, "error") | {number: kinds[mark] for number, mark in marks.items()}
    for epoch in (0, 1):
        losses = losses_in(epoch, faults)
        lost = Counter(fault["index"] for fault in losses)
        assert trained_in(epoch, steps) + lost == Counter(range(COUNT))
        assert lost.keys() >= bad.keys()
        for fault in losses:  # a batch whose time is up goes without the rest of its samples
            assert fault["kind"] == bad.get(fault["index"]) or "not tried" in fault["message"]


def write_shards(folder, sizes, marks):
    (folder / "data").mkdir()
    numbers = itertools.count()
    for shard, size in enumerate(sizes):
        with tarfile.open(folder / "data" / f"{shard}.tar", "w") as tar:
            for number in itertools.islice(numbers, size):
                for suffix, data in (("png", picture(number, marks.get(number, 0))), ("cls", b"1")):
                    member = tarfile.TarInfo(f"{number:03}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def test_a_job_on_uneven_shards_of_which_one_is_cut_resumes_and_accounts_for_every_sample(tmp_path):
    pytest.importorskip("webdataset")
    marks = {5: CRASHES, 120: HANGS, 150: CRASHES}
    write_shards(tmp_path, [60, 16, 52, 32], marks)  # rank 1 has the second and the last
    with tarfile.open(shard := tmp_path / "data" / "0.tar") as tar:
        end = tar.getmember("056.png").offset_data + 10
    os.truncate(shard, end)

    steps, faults = preempted_and_resumed(tmp_path, before=(2, 2), after=(2, 2))

    for epoch in (0, 1):
        assert trained_in(epoch, steps) == Counter(set(range(160)) - {*marks, *range(56, 60)})
        lost = [f"{fault['path']} {fault['message']}" for fault in losses_in(epoch, faults)]
        assert len(lost) == len(marks) + 1
        assert all(any(f"{number:03}" in text for text in lost) for number in marks)
        assert any("0.tar" in text and "end of data" in text for text in lost)


def test_the_example_runs_as_the_manual_starts_it(tmp_path):
    write_folders(tmp_path, {}, cut=[7])
    status, output = run(tmp_path, EXAMPLE, "data", "--out", "run", ranks=2)
    assert status == 0, output
    assert output.count("'replaced': 1") == 2  # once in each epoch
    assert torch.load(tmp_path / "run" / "checkpoint.pt", weights_only=True)["epoch"] == 2
