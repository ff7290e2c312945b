"""What `robustload run` and `report` tell of a program: its loaders, its ranks and its death."""

import json
import logging
import re
import shutil
import textwrap
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import cli
from support.frameworks import run
from support.ranks import on_ranks

import robustload
from robustload._faults.totals import RankRecord, Totals, odd_ranks
from robustload._faults.types import Fault
from robustload._run import odd_sample, summary
from robustload._run.notes import Note, Notes

RUN = ("-m", "robustload", "run")
PHOTOS = """
import glob, multiprocessing, sys, numpy as np, torch
from PIL import Image

def read(path):
    return torch.tensor(np.atleast_3d(Image.open(path))).permute(2, 0, 1).float()

class Photos:
    files = sorted(glob.glob("data/*"))
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index):
        return read(self.files[index]), 3 if index == 17 else index % 3
"""


@pytest.fixture
def program(tmp_path):
    cli.write(tmp_path / "data", {f"{n:02}.png": cli.pixels(n) for n in range(40)})

    def start(text, *flags):
        (tmp_path / "train.py").write_text(PHOTOS + textwrap.dedent(text))
        status, output = run(tmp_path, *RUN, *flags, "train.py")
        return status, output[output.rindex("robustload run: ") :]

    return start


@pytest.mark.slow
class TestDeath:
    @pytest.mark.slow
    def test_a_grey_image_that_kills_the_model_is_pointed_at(self, program, tmp_path):
        cli.write(tmp_path / "data", {"20.png": cli.pixels(0, (24, 32))})
        status, said = program("""
            for images, _ in torch.utils.data.DataLoader(Photos(), 1, shuffle=True):
                torch.nn.Conv2d(3, 1, 1)(images)
        """)
        assert status == 1
        assert re.search(r"Unlike the rest: 'data.*20.png': sample\[0\] has shape \(1, 24", said)

    @pytest.mark.slow
    def test_a_label_is_pointed_at_where_a_child_catches_its_error_and_exits(self, program):
        status, said = program("""
            def train(rank):
                for _, labels in torch.utils.data.DataLoader(Photos(), 4):
                    torch.nn.functional.cross_entropy(torch.zeros(4, 3), labels)

            if __name__ == "__main__":
                method = "fork" if sys.platform == "linux" else "spawn"
                torch.multiprocessing.start_processes(train, start_method=method)
        """)
        listed, odd = said.splitlines()[-2:]
        assert (status, re.findall(r"(\d+).png", listed)) == (1, ["16", "17", "18", "19"])
        assert re.search(
            r"17.png': sample\[1\] is 3, where \d+ other samples range from 0 to 2", odd
        )

    @pytest.mark.slow
    def test_a_read_before_any_loader_is_named_though_it_failed_in_a_pool(self, program, tmp_path):
        cli.write(tmp_path / "data", {"05.png": cli.cut(cli.encoded(cli.pixels(5)))})
        status, said = program("""
            def size(path):
                return read(path).numel()

            if __name__ == "__main__":
                with multiprocessing.Pool(1) as pool:
                    pool.map(size, Photos.files)
        """)
        assert status == 1
        assert re.search(r"died reading 'data.*05.png'.*truncated", said), said
        assert said.endswith("robustload scan data\n")

    @pytest.mark.slow
    def test_one_that_has_nothing_to_do_with_the_data_blames_none(self, program, tmp_path):
        (tmp_path / "logo.png").write_text("no image")
        status, said = program(
            """
            try:
                read("logo.png")
            except OSError:
                loader = torch.utils.data.DataLoader(Photos(), 4, shuffle=True)
            assert max(labels.max() for _ in range(2) for _, labels in loader) == 2
            raise OSError("the disk is full")
            """,
            *("--labels", "Classes(3)", "--cache"),
        )
        assert (status, "died" in said, "logo" in said) == (1, False, False)
        assert re.search(r"sample 17 .*replaced: .*no class for 3.*\(2 times\)", said), said
        assert "Used 78 samples and lost 2, in 2 epochs." in said
        assert re.search(r"The cache answered 40 of 8\d image reads", said)


def detection(seed, boxes=None, **changes):
    random = np.random.default_rng(seed)
    count = random.integers(1, 9) if boxes is None else boxes
    image = torch.tensor(random.random((3, *random.integers(8, 30, 2))))
    target = {"boxes": random.random((count, 4)), "labels": random.integers(0, 5, count)}
    return odd_sample.traits_of((image, {**target, "id": seed, "name": str(seed), **changes}))


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (detection(7, boxes=0), "['boxes'] is empty"),
        (detection(7, boxes=2, labels=np.array([[1], [2]])), "where the others have (any,)"),
        (detection(7, labels=np.array([1, -1])), "['labels'] holds -1"),
        (detection(7, labels=np.array([5])), "['labels'] holds 5"),
        (detection(7, weight=1, id=float("nan")), "['id'] holds NaN"),
    ],
)
def test_a_sample_is_odd_only_in_what_the_others_agree_on(sample, words):
    peers = [detection(seed) for seed in range(100)]
    assert words in odd_sample.difference(sample, peers)
    assert not any(odd_sample.difference(detection(seed), peers) for seed in range(100, 150))


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_a_check_gives_each_loader_a_true_verdict_and_changes_nothing_for_the_program(tmp_path):
    script, printed = Path(__file__).parent / "scripts" / "check_loaders.py", []
    for start in ((), (*RUN, "--check", "4")):
        cli.write(tmp_path, {"table": bytes(range(99)), "log": b""})
        status, output = run(tmp_path, "-u", *start, script)
        assert status == 0, output
        printed.append(
            re.sub(r"^robustload: .*\n", "", output.split("robustload run:")[0], flags=re.M)
        )
    assert printed[0] == printed[1]
    verdicts = dict(re.findall(r"^Loader \S+ \((\w+).*\n(?:  .*\n)*?  Check: (.*)", output, re.M))
    four = "The first 4 batches are the same as torch's, bit for bit."
    assert [verdicts.pop(name) for name in ("Augmented", "InWorkers", "Stream")] == [four] * 3
    assert verdicts.pop("Peeked").startswith("The first batch is the same")
    assert verdicts.pop("OneValueOff").endswith("Batch 2 DIFFERS from torch's, in batch[1].")
    assert "two runs of torch's own loader differ" in verdicts.pop("Unseeded")
    assert f"would write to {str(tmp_path / 'log')!r}" in verdicts.pop("Writes")
    assert "it crashed" in verdicts.pop("Crashes")


class Validation(list):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("bad")
        return torch.zeros(3), index % 2


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_fault_is_logged_once_though_each_round_makes_its_loader_anew(shuffle, caplog):
    with robustload.install(), caplog.at_level(logging.WARNING):
        for _ in range(3):
            list(torch.utils.data.DataLoader(Validation(range(9)), 3, shuffle))
    assert sum("OSError: bad" in line for line in caplog.messages) == 1
    assert sum("used 8 of 9 samples" in line for line in caplog.messages) == (0 if shuffle else 3)
    assert len(caplog.messages) == (2 if shuffle else 4)


class TwoReaders(list):
    def __getitem__(self, index):
        assert cv2.imread(f"mask{index}.png") is None
        pixels = cv2.imread("sound.pcx")
        return np.array(Image.open("sound.pcx")) if pixels is None else pixels, index % 2


def test_neither_a_second_reader_nor_an_optional_file_loses_a_sample(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4)).save("sound.pcx")
    list(loader := robustload.DataLoader(TwoReaders(range(2)), 2))
    faults = [(fault.path, fault.cause) for fault in loader.faults]
    assert faults == [("mask0.png", "missing"), ("mask1.png", "missing")]
    assert "used " not in caplog.text


def summary_of(folder, totals, options, faults=(), workers=1, status=0):
    RankRecord({"train.py:3": totals}, 0, 1).write(folder / "1.json")
    (notes := Notes(folder)).add(Note("loader", "train.py:3", number=workers))
    for fault in faults:
        notes.add_fault(fault, "train.py:3")
    return "\n".join(summary.lines(str(folder), options, status))


SLOW = {"epochs": 2, "used": 90, "seconds": 10, "waited": 8}
HUNG = Fault(3, None, "hang", "replaced", "it hung", cause="hang")


@pytest.mark.parametrize(
    ("totals", "faults", "flag", "given"),
    [
        (Totals(**SLOW), [], "--cache", {"cache": True}),
        (Totals(**SLOW, cache_misses=90, cache_full=50), [], "--cache-bytes", {"cache_bytes": 9}),
        (Totals(**SLOW), [HUNG], "--sample-timeout", {"sample_timeout": 5}),
        (Totals(**SLOW), [HUNG], "--quarantine-dir", {"quarantine_dir": "q"}),
    ],
)
def test_a_flag_is_advised_only_until_it_is_given(totals, faults, flag, given, tmp_path):
    options = {"cache": bool(totals.cache_misses)}
    assert flag in summary_of(tmp_path, totals, options, faults)
    said = summary_of(tmp_path, totals, options | given, faults)
    assert (flag in said, said.count("Advice: ")) == (False, 1)


def test_candidates_are_named_as_such(tmp_path):
    unclear = Fault(1, None, "error", "replaced", "bad", candidates=("a\x1b.jpg", "a.xml"))
    said = summary_of(tmp_path, Totals(**SLOW), {}, [unclear] * 3)
    assert r"No file is blamed; the candidates are 'a\x1b.jpg', 'a.xml' (3 times)" in said


def test_a_crash_of_a_program_without_workers_points_to_isolate(tmp_path):
    assert "--isolate" not in summary_of(tmp_path, Totals(), {}, status=-11)
    assert "--isolate" in summary_of(tmp_path, Totals(), {}, workers=0, status=-11)


class Uneven(list):
    def __getitem__(self, index):
        if index in (1, 4, 7):
            raise OSError("stale file")
        time.sleep(0.2 * (index % 3 == 2))
        return index


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_a_report_sums_up_the_ranks_and_names_the_slow_one_and_the_one_that_loses(tmp_path):
    def work(rank):
        data = Uneven(range(48))
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
        options = {"quarantine_dir": tmp_path, "on_error": "replace", "retries": 0}
        for _ in robustload.DataLoader(data, 8, sampler=sampler, **options):
            torch.distributed.barrier()

    on_ranks(3, work)
    text, document = cli.run("report", tmp_path).out, cli.run("report", tmp_path, "--json").json
    assert "Used 45 samples and lost 3, in 1 epoch on 3 ranks." in text
    assert re.findall(r"Rank \d \w+ \w+", text) == ["Rank 1 loses more", "Rank 2 is slow"]
    assert [(one["rank"], one["lost"]) for one in document["ranks"]] == [(0, 0), (1, 3), (2, 0)]


def test_ranks_that_differ_by_chance_are_not_named():
    alike = [Totals(9, 900, lost, 100, waited) for lost, waited in ((9, 2), (0, 5), (18, 9))]
    assert list(odd_ranks(enumerate(alike))) == []
    slow_step = Totals(9, 900, 0, 200, 2)
    assert [odd[:2] for odd in odd_ranks(enumerate([*alike, slow_step]))] == [(3, "slow")]


def test_a_report_reads_format_1_and_only_the_latest_job(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "rank-format-1.json"
    (folder := tmp_path / "ranks").mkdir()
    shutil.copy(stored, folder)
    RankRecord({"old": Totals(1)}, 0, 2, "earlier", time="2001").write(folder / "earlier.json")
    ran = cli.run("report", tmp_path, "--json")
    ((name, totals),) = json.loads(stored.read_text())["loaders"].items()
    assert (ran.status, ran.json["format"]) == (0, 1)
    assert ran.json["ranks"] == [{"rank": 1, "host": "node2", "loader": name, **totals}]
    assert "Only 1 of its ranks" in cli.run("report", tmp_path).out
