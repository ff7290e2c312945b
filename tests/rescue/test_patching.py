"""The patches reach a reader under any name, last for good, and harm no program.

A patch cannot be taken off, so what concerns the time before it runs in a process of its own.
"""

import inspect
import pkgutil
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, UnidentifiedImageError
from support.rescue import Files, listening, noise, png_bytes, with_bad_checksum
from support.system import start_script
from support.workers import run_script
from torchvision.io import decode_image, decode_png

import robustload
from robustload import _readers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

PIXELS = noise(9, 7, 3)


@pytest.fixture
def odd(tmp_path):
    (tmp_path / "good.png").write_bytes(png_bytes(PIXELS))
    (path := tmp_path / "odd.png").write_bytes(with_bad_checksum(png_bytes(PIXELS), b"IHDR"))
    return str(path)


def run(folder, source):
    output, errors = start_script(folder, source).communicate()
    assert output.endswith("done\n"), errors


@pytest.mark.slow
def test_opencvs_reader_is_reached_wherever_the_program_has_kept_it(odd, tmp_path):
    run(
        tmp_path,
        f"""
        import gc
        from collections import namedtuple
        from dataclasses import dataclass
        from functools import partial

        import cv2
        from cv2 import imread
        from support.rescue import Files

        import robustload

        class Plain:
            shared = cv2.imread
            static = staticmethod(partial(cv2.imread, flags=1))

            def __init__(self):
                self.own = cv2.imread

        @dataclass(frozen=True, slots=True)
        class Slotted:
            read: object

        def closure(kept):
            return lambda path: kept(path)

        plain, slotted, pair = Plain(), Slotted(imread), namedtuple("Pair", "a read")(1, imread)
        table, nested = {{".png": [imread]}}, ((imread,),)
        readers = [
            *(imread, closure(imread), lambda p, read=imread: read(p)),
            *(lambda p, *, read=imread: read(p), lambda p: imread(p), lambda p: plain.own(p)),
            *(lambda p: plain.shared(p), lambda p: plain.static(p), lambda p: slotted.read(p)),
            *(lambda p: table[".png"][0](p), lambda p: nested[0][0](p), lambda p: pair.read(p)),
        ]
        gc.freeze()
        for number, read in enumerate(readers):
            loader = robustload.DataLoader(Files([{odd!r}], lambda path: read(path).shape))
            assert len(list(loader)) == loader.fault_counts["rescued"] == 1, number
        assert imread is cv2.imread
        print("done")
        """,
    )


@pytest.mark.slow
def test_an_earlier_alias_can_still_be_pickled_copied_and_sent_to_a_worker(odd, tmp_path):
    run(
        tmp_path,
        f"""
        import copy, io, pickle

        import cloudpickle, cv2, imageio.v3, numpy as np, torch, torchvision
        from PIL import Image
        from support.rescue import Files

        def readers():
            return [
                *(cv2.imread, np.fromfile, open, Image.open, Image.Image.convert),
                *(torchvision.io.read_image, imageio.v3.imread),
            ]

        def main():
            import robustload

            earlier, unreached = readers(), frozenset([cv2.imread])
            dataset = Files([{odd.replace("odd.png", "good.png")!r}], cv2.imread)
            ((image, _),) = robustload.DataLoader(dataset, cache=True)
            for kept in (earlier, readers(), copy.deepcopy(earlier)):
                torch.save(kept, file := io.BytesIO())
                for data in (pickle.dumps(kept), cloudpickle.dumps(kept)):
                    assert pickle.loads(data) == readers() and b"robustload" not in data
                assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) == earlier
            assert pickle.loads(pickle.dumps(unreached)) == unreached and cv2.imread in unreached
            dataset.others = earlier
            ((again, _),) = torch.utils.data.DataLoader(
                dataset, num_workers=1, multiprocessing_context="spawn"
            )
            assert torch.equal(again, image)
            print("done")

        if __name__ == "__main__":
            main()
        """,
    )


@pytest.mark.slow
def test_a_library_is_patched_when_a_sample_first_imports_it_and_no_sooner(odd, tmp_path):
    run(
        tmp_path,
        f"""
        import gc, sys

        from support.rescue import READS, Files

        import robustload

        gc.get_referrers = None  # The program has no alias of OpenCV's, so there is no search.
        list(robustload.DataLoader([0]))
        assert not {{"cv2", "imageio", "torchvision", "torchcodec"}} & set(sys.modules)
        for read in READS:
            loader = robustload.DataLoader(Files([{odd!r}], read))
            assert len(list(loader)) == loader.fault_counts["rescued"] == 1, read
        assert type(open) is type(len)  # Only a cache needs that patched.
        print("done")
        """,
    )


def test_outside_a_load_and_in_other_threads_a_reader_is_as_ever(odd):
    outcomes = []

    def plain():
        outcomes.append(cv2.imread(odd))
        with pytest.raises(UnidentifiedImageError) as caught:
            Image.open(odd)
        outcomes.append(caught.type)

    with listening() as heard:
        (thread := threading.Thread(target=plain)).start()
        thread.join()
    plain()
    assert outcomes == [None, UnidentifiedImageError] * 2
    assert heard.reads == heard.failures == []


def test_a_patched_reader_shows_its_own_signature_source_and_help():
    _readers.patch()
    assert [*inspect.signature(Image.open).parameters] == ["fp", "mode", "formats"]
    assert inspect.getfullargspec(Image.open).args == ["fp", "mode", "formats"]
    assert inspect.getsource(decode_png).startswith("def decode_png(")
    assert (cv2.imread.__name__, cv2.imread.__doc__[:7]) == ("imread", "imread(")


def _decoded(data: torch.Tensor) -> torch.Tensor:
    return decode_png(data) + 1


def test_torchvisions_reader_can_be_scripted_and_traced():
    _readers.patch()
    data = torch.tensor([*png_bytes(PIXELS)], dtype=torch.uint8)
    for decode in (torch.jit.script(_decoded), torch.jit.trace(_decoded, data)):
        assert np.array_equal(decode(data).permute(1, 2, 0), PIXELS + 1)
    assert torch.equal(torch.jit.script(decode_png)(data), decode_image(data))


@pytest.mark.slow
def test_a_function_that_reads_can_be_compiled(odd):
    def total(path):
        images = np.array(Image.open(path).convert("RGB")), cv2.imread(path)
        return sum(torch.from_numpy(image).sum() for image in images)

    _readers.patch()
    assert torch.compile(total, backend="eager")(odd.replace("odd.", "good.")) == 2 * PIXELS.sum()


def test_an_array_of_a_files_bytes_can_still_be_resized(odd):
    def padded(path):
        data = np.fromfile(path, np.uint8)
        data.resize(1000)
        return data

    loader = robustload.DataLoader(Files([odd], padded))
    assert [data.shape for data, _ in loader] == [(1, 1000)]
    assert not loader.faults


def test_every_patch_finds_its_function_and_the_manual_names_it():
    import imageio  # noqa: F401
    import torchcodec  # noqa: F401

    Image.init()
    list(robustload.DataLoader([0], cache=True))
    manual = (Path(__file__).parents[2] / "docs" / "differences.md").read_text(encoding="utf-8")
    for adapter, _ in _readers._ADAPTERS.values():
        for patch in getattr(_readers.adapters, adapter).PATCHES:
            assert hasattr(pkgutil.resolve_name(patch.target), "_robustload_target"), patch.target
            assert f"{patch.name}`" in manual


@pytest.mark.slow
def test_a_program_that_puts_a_stub_in_a_readers_place_still_works(tmp_path):
    source = """
import sys, types
sys.modules["cv2"] = types.ModuleType("cv2")
import robustload
print(len(list(robustload.DataLoader(range(3)))))
"""
    batches, errors = run_script(tmp_path, source)
    assert (batches, errors.count("reads through opencv get no rescue")) == (3, 1)
