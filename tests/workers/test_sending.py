"""A worker that is a new process takes what a forked one takes."""

import functools
import importlib.util
import json
import multiprocessing
import os
import sys
import threading

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support.loader import Clean, assert_same, seed_all
from support.workers import NEW_PROCESS, run_script
from torch.utils import data

from robustload import DataLoader, LoadError, _readers

pytestmark = pytest.mark.slow


def loader_of(dataset, **arguments):
    arguments = {"num_workers": 1, "persistent_workers": True, **arguments}
    return DataLoader(dataset, multiprocessing_context=NEW_PROCESS, **arguments)


class Calls:
    def __init__(self, function, length=4, **attributes):
        self.function, self.length = function, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(self, index)


def test_the_stack_of_code_that_was_sent_by_value_names_its_file():
    with pytest.raises(ZeroDivisionError, match=r'test_sending.py", line \d+, in <lambda>'):
        list(loader_of(Calls(lambda dataset, index: 1 // index), on_error="raise"))


def test_lambdas_and_local_classes_give_torchs_batches():
    class Scaled(Clean):
        @functools.cached_property
        def scale(self):
            return 3

        def __getitem__(self, index):
            values, index = super().__getitem__(index)
            return values * self.scale, index

    seed_all(0)
    batches = list(
        loader_of(
            Scaled(12),
            batch_size=3,
            num_workers=2,
            collate_fn=lambda samples: data.default_collate(samples),
            worker_init_fn=lambda _: None,
        )
    )
    seed_all(0)
    assert_same(batches, [[x * 3, y] for x, y in data.DataLoader(Clean(12), 3, num_workers=2)])


def test_shared_values_locks_queues_and_tensors_stay_shared():
    def count(dataset, index):
        with dataset.calls.get_lock():
            dataset.calls.value += 1
        dataset.queue.put(index)
        dataset.seen[index] = True
        return index

    context = multiprocessing.get_context(NEW_PROCESS)
    shared = {"calls": context.Value("i"), "queue": context.SimpleQueue()}
    dataset = Calls(count, seen=torch.zeros(4, dtype=torch.bool), **shared)
    assert len(list(loader_of(dataset, num_workers=2))) == dataset.calls.value == 4
    assert sorted(dataset.queue.get() for _ in range(4)) == [0, 1, 2, 3]
    assert dataset.seen.all()


def test_thousands_of_small_tensors_do_not_take_a_descriptor_each():
    tensors = [torch.full((3,), number) for number in range(2000)]
    assert torch.equal(next(iter(loader_of(tensors, batch_size=2000))), torch.stack(tensors))
    assert sum(tensor.is_shared() for tensor in tensors) < 100


def test_a_dataset_larger_than_the_socket_reaches_every_worker():
    rows = np.arange(3 * 2**20).reshape(4, -1)
    batches = list(loader_of(rows, num_workers=2))
    assert torch.equal(torch.cat(batches), torch.from_numpy(rows))


def test_a_module_that_import_would_not_find_goes_by_value(tmp_path, monkeypatch):
    (tmp_path / "rows.py").write_text(
        "import collections\n"
        "Row = collections.namedtuple('Row', 'number')\n"
        "def row(dataset, index): return Row(index)\n"
    )
    spec = importlib.util.spec_from_file_location("plugins.rows", tmp_path / "rows.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "plugins", module)
    monkeypatch.setitem(sys.modules, "plugins.rows", module)
    spec.loader.exec_module(module)
    rows = list(loader_of(Calls(module.row), batch_size=None))
    assert [(type(row), row.number) for row in rows] == [(module.Row, n) for n in range(4)]


def test_an_alias_of_a_reader_can_be_sent_once_the_readers_are_patched(tmp_path):
    def read(dataset, _):
        return dataset.opencv(dataset.path).shape, dataset.pillow(dataset.path).size

    Image.new("RGB", (5, 4)).save(path := str(tmp_path / "one.png"))
    dataset = Calls(read, 1, opencv=cv2.imread, pillow=Image.open, path=path)
    _readers.patch()
    batches = iter(loader_of(dataset, batch_size=None))
    assert list(batches) == [[[4, 5, 3], [5, 4]]]


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (lambda env: {"dataset": data.Subset(Calls(None, env=env), [0])}, "dataset.dataset.env"),
        (lambda env: {"dataset": Calls(None, parts=[{"db": env}])}, "dataset.parts[0]['db']"),
        (lambda env: {"dataset": [1], "collate_fn": lambda _: env}, "collate_fn.env"),
        (lambda env: {"dataset": type("Rows", (list,), {"env": env})([1])}, "dataset.env"),
    ],
)
def test_what_cannot_be_sent_is_named_with_the_fix(arguments, path):
    with pytest.raises(TypeError, match="worker_init_fn") as caught:
        iter(loader_of(**arguments(threading.Lock())))
    assert f" {path} cannot be sent" in str(caught.value)
    assert not multiprocessing.active_children()


class FailsToArrive(Clean):
    def __setstate__(self, state):
        with open(state["structure"], "a") as tally:
            tally.write(".")
        if state["length"] == 1:
            os._exit(3)
        raise ConnectionError("no database here")


@pytest.mark.parametrize(
    ("length", "error", "words"),
    [(8, ConnectionError, r"(?s)while it started.*__setstate__"), (1, LoadError, "code 3")],
)
def test_a_worker_that_fails_while_starting_is_reported_once(length, error, words, tmp_path):
    with pytest.raises(error, match=words) as caught:
        list(loader_of(FailsToArrive(length, tmp_path / "starts")))
    assert (tmp_path / "starts").read_text() == "."
    assert "memory" not in str(caught.value)


PROGRAM = """
import collections, dataclasses, functools, json, multiprocessing, threading
import torch
from PIL import Image, ImageFile
from pillow_heif import register_heif_opener
from robustload import DataLoader

open("runs", "a").write(".")
ImageFile.LOAD_TRUNCATED_IMAGES = True
register_heif_opener()
torch.set_default_dtype(torch.float64)
Sample = collections.namedtuple("Sample", "value settings")
LOCK, offset = threading.Lock(), None

@dataclasses.dataclass(frozen=True)
class Key:
    row: int

class Refused(Exception):
    pass

@functools.lru_cache
def square(number):
    return number * number

def connect(worker):
    global offset
    offset = 100

class Rows(torch.utils.data.Dataset):
    def __getitem__(self, key):
        if key.row == 3:
            raise Refused
        with LOCK:
            settings = ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in Image.OPEN, torch.ones(1).itemsize
            return Sample(square(key.row) + offset, settings)

loader = DataLoader(
    Rows(), None, sampler=[Key(row) for row in range(4)], num_workers=1, worker_init_fn=connect,
    on_error="raise", multiprocessing_context="spawn", persistent_workers=True,
)
samples = []
try:
    for sample in loader:
        assert type(sample) is Sample
        samples.append(sample)
except Refused:
    print(json.dumps([samples, multiprocessing.get_start_method(allow_none=True)]))
"""
EXPECTED = [[[value, [True, True, 8]] for value in (100, 101, 104)], None]


def test_a_script_without_a_guard_runs_once_and_its_start_method_stays_open(tmp_path):
    assert run_script(tmp_path, PROGRAM)[0] == EXPECTED
    assert (tmp_path / "runs").read_text() == "."


def test_a_notebooks_classes_reach_the_workers_and_come_back(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(tmp_path))
    printed = []
    try:
        reply = client.execute_interactive(
            PROGRAM, output_hook=lambda message: printed.append(message["content"].get("text", ""))
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    assert json.loads("".join(printed).splitlines()[-1]) == EXPECTED


def test_a_guarded_script_is_imported_and_what_its_guard_defines_is_sent(tmp_path):
    script = """
        import json, os, sys

        IMPORTED_IN, connection = os.getpid(), None
        assert "torch" not in sys.modules, "the script's imports come first"

        def connect(worker):
            global connection
            connection = "open"

        def main(dataset):
            from robustload import DataLoader

            options = {"worker_init_fn": connect, "multiprocessing_context": "spawn"}
            loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, **options)
            print(json.dumps(list(loader)))

        def imported_here():
            return IMPORTED_IN == os.getpid()

        if __name__ == "__main__":
            scale = 7

            class Rows(list):
                def __getitem__(self, index):
                    return index * scale, connection, imported_here()

            main(Rows([0, 1]))
    """
    assert run_script(tmp_path, script)[0] == [[0, "open", True], [7, "open", True]]
