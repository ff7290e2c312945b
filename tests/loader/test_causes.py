"""Each fault gets its true cause, and only a crash, a hang or bad bytes outlast the epoch."""

import errno
import itertools
import random
import threading
import urllib.error
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import loader as support
from support.loader import Clean, Faulty, ids

from robustload import DataLoader, LoadError, RobustDataset
from robustload._faults import classify, policy

pytestmark = pytest.mark.slow


def named(name, base=Exception):
    return type(name, (base,), {})("words")


def http(status):
    return urllib.error.HTTPError("address", status, "words", None, None)


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.EIO, "words"), "storage"),
        (RuntimeError("[Errno 2] No such file or directory: 'a.png'"), "missing"),
        (OSError("Unable to open file (errno = 24, error message = 'Too many')"), "descriptors"),
        (RuntimeError("you tried to allocate 9 bytes. Error code 12 (Cannot allocate)"), "memory"),
        (PermissionError(errno.EACCES, "words"), "permission"),
        (named("ConnectionError", OSError), "storage"),
        (named("EndpointConnectionError"), "storage"),
        (named("ReadTimeout"), "storage"),
        (named("ConnectedComponentsError"), "exception"),
        (http(503), "storage"),
        (http(404), "exception"),
        (raised_from(ValueError("words"), MemoryError()), "memory"),
        (ImportError("words"), "bug"),
    ],
)
def test_other_libraries_exceptions_get_their_cause(error, cause):
    assert classify.cause_of(error) == cause


def test_an_exception_that_the_training_loop_is_handling_is_no_cause():
    loader = DataLoader(Faulty(8, "exception", (5,)), 4)
    try:
        open("no checkpoint").close()
    except FileNotFoundError:
        list(loader)
    assert [(f.cause, f.message) for f in loader.faults] == [
        ("exception", "ValueError: bad sample")
    ]


class Flagged(Clean):
    """Samples 10 to 12 raise for as long as `flag` exists."""

    def __init__(self, flag, error):
        super().__init__(100)
        self.flag, self.error = flag, error
        flag.touch()

    def __getitem__(self, index):
        if 10 <= index < 13 and self.flag.exists():
            raise self.error
        return 0, index


@pytest.mark.parametrize("error", [http(503), PermissionError(errno.EACCES, "no"), KeyError(1)])
@pytest.mark.parametrize("how", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_loss_that_is_no_crash_or_bad_bytes_is_tried_in_the_next_epoch(
    error, how, tmp_path, monkeypatch
):
    monkeypatch.setattr(policy, "FOLDER_WAIT", 0.1)
    loader = DataLoader(Flagged(tmp_path / "flag", error), 10, retries=1, **how)
    assert len(ids(loader)) == 97
    (tmp_path / "flag").unlink()
    assert ids(loader) == list(range(100))


class Unlucky(Clean):
    """A crop that often misses the one small box of every tenth image."""

    def __getitem__(self, index):
        if random.random() < 0.45 and index % 10 == 3:
            raise ValueError("the crop holds no box")
        return 0, index


def test_under_an_endless_sampler_losses_do_not_pile_up():
    support.seed_all(0)
    sampler = itertools.cycle(range(400))
    loader = DataLoader(Unlucky(400), 40, sampler=sampler)
    assert len(ids(itertools.islice(loader, 150))) == 6000
    assert loader.fault_counts["replaced"] > 30


def test_under_another_loader_losses_do_not_pile_up():
    support.seed_all(0)
    dataset = RobustDataset(Unlucky(400))
    for _ in range(15):
        assert len(ids(torch.utils.data.DataLoader(dataset, 40))) == 400
    assert dataset.fault_counts["replaced"] > 30


class Branching(Clean):
    def __init__(self, branch, own_generator):
        super().__init__(200)
        self.branch, self.chance = branch, random.Random(0) if own_generator else random

    def __getitem__(self, index):
        return self.branch(self) if self.chance.random() < 0.2 else 0, index


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"rescue": False}])
@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize(
    ("branch", "error"),
    [
        (lambda self: self.flipp(), AttributeError),
        (lambda self: len(self, 1), TypeError),
        (lambda self: torch.zeros(2) @ torch.zeros(3), RuntimeError),
        (lambda self: np.zeros(2) + np.zeros(3), ValueError),
        (lambda self: support.FAULTS["exception"](), ValueError),
    ],
)
def test_a_bug_on_a_random_branch_stops_the_run(branch, error, own_generator, options):
    support.seed_all(0)
    with pytest.raises(error, match="random branch"):
        list(DataLoader(Branching(branch, own_generator), 20, **options))


@pytest.mark.parametrize("rescue", [True, False])
def test_a_mixups_corrupt_partner_is_no_bug(rescue, tmp_path):
    (tmp_path / "partner.png").write_text("no image")
    support.seed_all(0)
    dataset = Branching(lambda _: cv2.imread(str(tmp_path / "partner.png")).shape, False)
    loader = DataLoader(dataset, 20, shuffle=True, rescue=rescue)
    assert len(ids(loader)) == 200
    assert loader.fault_counts["retried"] > 20


@pytest.mark.parametrize(
    ("error", "words"),
    [(MemoryError(), "out of memory"), (OSError(errno.EMFILE, "Too many"), "too many open files")],
)
def test_a_worker_that_has_run_out_of_something_is_told_so(error, words, monkeypatch):
    class Leaking(Clean):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            if self.loads > 8:
                raise error
            return 0, index

    monkeypatch.setattr(policy, "MISSING_WAIT", 0.3)
    with pytest.raises(type(error), match=words) as raised:
        list(DataLoader(Leaking(40), 4, num_workers=1))
    assert "storage" not in str(raised.value)


def test_one_folder_that_is_gone_for_two_seconds_costs_nothing(tmp_path):
    one, other = (support.write_files(tmp_path / name, 60, {}) for name in ("one", "other"))
    paths = [(one, other)[number % 2][number] for number in range(60)]
    (tmp_path / "other").rename(tmp_path / "away")
    timer = threading.Timer(2, (tmp_path / "away").rename, [tmp_path / "other"])
    timer.start()
    assert ids(DataLoader(support.Files(paths), 4)) == list(range(60))
    timer.join()


def test_a_message_carries_the_root_of_its_chain_and_not_a_librarys_noise():
    error = raised_from(RuntimeError("decoding failed\n" + "noise\n" * 5000), KeyError("codec"))
    message = classify.describe(error)
    assert message.startswith("RuntimeError: decoding failed")
    assert message.endswith("(caused by KeyError: 'codec')")
    assert len(message) < 1200


def test_the_diagnosis_comes_first_and_names_the_function_that_takes_the_argument():
    dataset = Faulty(40, "exception", (1, 5, 9))
    with pytest.raises(ValueError, match=r"^robustload: 2 samples are lost") as raised:
        list(DataLoader(dataset, 4, num_workers=1, max_bad=1))
    assert "DataLoader(max_bad=...)" in str(raised.value)
    with pytest.raises(ValueError, match=r"RobustDataset\(max_bad=\.\.\.\)"):
        list(RobustDataset(dataset, max_bad=1))


def test_a_crash_that_read_no_image_gets_no_advice_about_images():
    with pytest.raises(LoadError, match="SIGSEGV") as raised:
        list(DataLoader(Faulty(8, "segv", (5,)), 4, num_workers=1, on_error="raise"))
    assert "image" not in str(raised.value)


def test_torchs_timeout_names_the_sample_and_shows_the_stack_and_the_worker_goes_on(tmp_path):
    class Waiting(Clean):
        def __getitem__(self, index):
            while index == 2 and not (tmp_path / "go").exists():
                threading.Event().wait(0.02)
            return 0, index

    loader = DataLoader(Waiting(4), 2, num_workers=1, timeout=2)
    batches = iter(loader)
    next(batches)
    with pytest.raises(RuntimeError, match=r"(?s)after 2 seconds.*sample 2.*in __getitem__"):
        next(batches)
    (tmp_path / "go").touch()
    assert (ids(batches), loader.faults) == ([2, 3], [])


def test_a_collation_error_names_the_field():
    dataset = [{"image": torch.zeros(3), "slide": Path(f"{i}.svs")} for i in range(8)]
    with pytest.raises(TypeError, match=r"cannot take sample\['slide'\]"):
        list(DataLoader(dataset, 4, num_workers=1))


def images(grey):
    return [(torch.zeros(1 if index in grey else 3, 8, 8), index) for index in range(200)]


def test_a_rare_grey_image_is_lost_with_the_advice_to_convert(caplog):
    loader = DataLoader(images({7}), 8)
    assert len(ids(loader)) == 199
    assert [fault.cause for fault in loader.faults] == ["channels"]
    assert '.convert("RGB")' in caplog.text


def test_many_grey_images_stop_the_run_before_any_is_dropped_unless_max_bad_allows():
    dataset = images(set(range(4, 200, 5)))
    loader = DataLoader(dataset, 8)
    with pytest.raises(RuntimeError, match="convert"):
        list(loader)
    assert loader.fault_counts == {"raised": 1}
    assert len(ids(DataLoader(dataset, 8, max_bad=0.5))) == 160


@pytest.mark.parametrize(
    "bad",
    [
        float("nan"),
        np.float32("inf"),
        np.array([1, np.nan]),
        torch.tensor([1, -torch.inf]).bfloat16(),
        torch.tensor([complex(0, np.nan)]),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_check_finite_loses_the_sample_and_names_the_field(bad, stream):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples)

    large = torch.full((9,), 60000, dtype=torch.half)  # finite, though the sum is not
    samples = [({"x": [bad if i == 5 else 0.0], "large": large}, i) for i in range(8)]
    loader = DataLoader(Stream() if stream else samples, 4, collate_fn=list, check_finite=True)
    assert [sample[1] for batch in loader for sample in batch] == [0, 1, 2, 3, 4, 6, 7]
    (fault,) = loader.faults
    assert (fault.cause, fault.message) == ("non-finite", "sample[0]['x'][0] holds NaN or infinity")


def test_one_file_is_logged_once_and_named_at_the_end_of_each_fixed_pass(tmp_path, caplog):
    paths = support.write_files(tmp_path, 8, {5: "exception"})
    loader = DataLoader(support.NamedFiles(paths), 4, sampler=[0, 5, 1, 5, 5, 2, 3, 4])
    list(loader), list(loader)
    assert loader.fault_counts == {"skipped": 6}
    assert sum("005.txt') skipped" in message for message in caplog.messages) == 1
    assert sum("used 7 of 8 samples" in message for message in caplog.messages) == 2


def test_in_a_notebook_the_faults_are_a_table_in_which_text_stays_text():
    class Marked(Clean):
        def __getitem__(self, index):
            return Image.open("<b>.png") if index == 1 else index

    loader = DataLoader(Marked(4), 4, retries=0)
    list(loader)
    html = loader.faults._repr_html_()
    assert "<td>1</td><td>skipped</td>" in html
    assert "&lt;b&gt;.png" in html
    assert "<b>" not in html
