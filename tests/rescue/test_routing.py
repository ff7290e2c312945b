"""When a read is routed, how the readers are reached, and that nothing of it is left behind."""

import copy
import gc
import io
import subprocess
import sys
import threading
import weakref
import zipfile
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import imageio.v2
import imageio.v3
import numpy as np
import psutil
import pytest
import torchvision
from cv2 import imread as imported_imread
from PIL import Image, UnidentifiedImageError
from PIL.Image import open as imported_open
from support import rescue as rescue_support
from support.aliases import ALIASED
from support.rescue import READERS, READS, listening, noise, png_bytes, with_bad_checksum
from torchvision.io import (
    decode_gif,
    decode_image,
    decode_jpeg,
    decode_png,
    decode_webp,
    read_file,
    read_image,
)

import robustload
from robustload._rescue import routing

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PIXELS = noise(9, 7, 3)
ROUTES = routing()


def _file(folder, name, data):
    (folder / name).write_bytes(data)
    return str(folder / name)


@pytest.fixture
def good(tmp_path):
    return _file(tmp_path, "good.png", png_bytes(PIXELS))


@pytest.fixture
def odd(tmp_path):
    return _file(tmp_path, "odd.png", with_bad_checksum(png_bytes(PIXELS), b"IHDR"))


@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_a_failed_read_is_rescued_and_counted_once(read, odd):
    with listening(ROUTES) as heard:
        assert np.array_equal(read(odd), PIXELS)
    assert heard.notes == [("rescued", "error", odd)]


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_good_read_is_attributed_and_not_counted(read, fallback, good):
    with listening(ROUTES, fallback=fallback) as heard:
        assert np.array_equal(read(good), PIXELS)
    (first_path, reader), last = heard.reads
    assert (first_path, last, heard.notes) == (good, (good, None), [])
    assert reader in READERS


@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_without_rescue_the_reader_fails_as_it_always_did(read, odd):
    with pytest.raises((OSError, RuntimeError, SyntaxError, cv2.error)) as plain:
        read(odd)
    with listening(ROUTES, fallback=False, rescue=False, ban=READERS), pytest.raises(plain.type):
        read(odd)


@pytest.mark.parametrize("read", [*READS, *ALIASED])
@pytest.mark.parametrize(
    "data", [b"", b"<html>Not found</html>", png_bytes(noise(64, 64, 3))[:-2000]]
)
def test_what_no_decoder_reads_is_a_decode_error_on_that_file(read, data, tmp_path):
    path = _file(tmp_path, "bad.png", data)
    with listening(ROUTES) as heard, pytest.raises(robustload.DecodeError) as caught:
        read(path)
    assert (caught.value.path, caught.value._damaged, heard.notes) == (path, True, [])
    assert "bad.png" in str(caught.value)


@pytest.mark.parametrize("read", READS)
def test_a_missing_file_is_no_decode_error(read, tmp_path):
    kind = RuntimeError if read is rescue_support.read_with_torchvision else FileNotFoundError
    with listening(ROUTES), pytest.raises(kind, match="No such file"):
        read(str(tmp_path / "missing.png"))


def test_a_storage_error_is_not_hidden_by_a_second_read():
    class Flaky(io.BytesIO):
        def read(self, size=-1):
            self.read = super().read
            raise OSError(5, "Input/output error")

    with listening(ROUTES), pytest.raises(OSError, match="Input/output"):
        Image.open(Flaky(png_bytes(PIXELS)))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda path: Image.open(path, "w"),
        lambda path: Image.open(path, formats="PNG"),
        lambda path: Image.open(path, colour=True),
        lambda path: read_image(path, "PURPLE"),
        lambda path: read_image(path, 3),
        lambda path: decode_png(path),
        lambda path: decode_image(read_file(path).float()),
        lambda path: decode_gif(read_file(path), "RGB"),
        lambda path: decode_webp(read_file(path), apply_exif_orientation=True),
        lambda path: cv2.imread(path, "colour"),
        lambda path: imageio.v2.imread(path, plugin="pillow"),
        lambda path: imageio.v3.imread(path, index=4),
        lambda path: imageio.v3.imread(path, mode="PURPLE"),
        lambda path: imageio.v2.imread(path, format="purple"),
        lambda path: imageio.v2.imread(path, as_gray=True),
    ],
)
def test_a_mistake_in_the_call_is_not_rescued(misuse, good):
    with pytest.raises(Exception) as plain:
        misuse(good)
    with listening(ROUTES), pytest.raises(plain.type):
        misuse(good)


def test_asking_opencv_for_both_channel_orders_is_not_rescued(good):
    both = cv2.IMREAD_COLOR_BGR | cv2.IMREAD_COLOR_RGB
    try:
        cv2.imread(good, both)
    except cv2.error:
        with listening(ROUTES), pytest.raises(cv2.error):
            cv2.imread(good, both)
    else:
        pytest.skip("this OpenCV accepts both channel orders at once")


def test_a_plugin_that_is_not_imitated_is_not_answered_for(good):
    with listening(ROUTES, ban=READERS) as heard:
        imageio.v2.imread(good, "opencv")
    assert heard.notes == []


def test_a_format_that_the_user_ruled_out_stays_out(good):
    with listening(ROUTES), pytest.raises(robustload.DecodeError, match="formats="):
        Image.open(good, formats=["JPEG"])


def test_pillow_stays_lazy_for_draft_and_verify(tmp_path, good):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    with listening(ROUTES), Image.open(tmp_path / "a.jpg") as photo:
        Image.open(good).verify()
        photo.draft("RGB", (16, 16))
        assert photo.size == (16, 16)


def test_the_path_is_found_from_files_and_tensors_but_not_from_archives(odd, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(odd, "odd.png")
    with open(odd, "rb") as file, zipfile.ZipFile(tmp_path / "a.zip") as archive:
        with listening(ROUTES) as heard:
            Image.open(file)
            Image.open(Path(odd))
            decode_image(read_file(odd))
            decode_jpeg(read_file(odd))
            Image.open(archive.open("odd.png"))
            imageio.v3.imread(Path(odd).read_bytes(), plugin="pillow")  # PyAV could read it
        assert [path for *_, path in heard.notes] == [odd] * 4 + [None] * 2


def _holders():
    """Ways to keep `cv2.imread`, each as a function that fetches it from there."""
    kept = cv2.imread

    class Plain:
        shared = cv2.imread
        static = staticmethod(partial(cv2.imread, flags=1))

        def __init__(self):
            self.own = cv2.imread

    @dataclass(frozen=True, slots=True)
    class Slotted:
        read: object

    def positional(read=cv2.imread):
        return read

    def keyword(*, read=cv2.imread):
        return read

    plain, slotted, pair = Plain(), Slotted(kept), namedtuple("Pair", "name read")("a", kept)
    table = SimpleNamespace(by_suffix={".png": [kept]}, nested=((kept,),), pair=pair)
    return [
        *(lambda: imported_imread, lambda: kept, positional, keyword),
        *(lambda: plain.own, lambda: plain.shared, lambda: plain.static, lambda: slotted.read),
        *(lambda: table.by_suffix[".png"][0], lambda: table.nested[0][0], lambda: table.pair.read),
    ]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_builtin_is_reached_wherever_it_is_kept_and_then_put_back(frozen, odd):
    with ROUTES:  # The references below are newer than the first search.
        pass
    holders = _holders()
    before = [holder() for holder in holders]
    if frozen:
        gc.freeze()
    try:
        with listening(ROUTES):
            for holder in holders:
                assert np.array_equal(holder()(odd), PIXELS[..., ::-1])
    finally:
        gc.unfreeze()
    assert [holder() for holder in holders] == before


def test_a_new_holder_is_reached_though_other_references_were_dropped_meanwhile(odd):
    unseen = {imported_imread: imported_imread.__name__}, {imported_imread}
    with ROUTES:
        pass
    del unseen
    holder = [imported_imread]
    with listening(ROUTES):
        assert np.array_equal(holder[0](odd), PIXELS[..., ::-1])


def test_two_loaders_do_not_keep_each_other_searching(monkeypatch):
    first, second = routing(), routing()
    gc.collect()
    for turn in range(4):
        if turn == 2:
            monkeypatch.setattr(gc, "get_referrers", lambda *_: pytest.fail("searched again"))
        for routes in (first, second):
            with routes:
                pass


def test_the_heap_is_not_searched_again_while_nothing_changes(monkeypatch):
    gc.collect()
    with ROUTES:
        pass
    monkeypatch.setattr(gc, "get_referrers", lambda *_: pytest.fail("searched again"))
    with ROUTES:
        assert copy.deepcopy(cv2.imread).__name__ == cv2.imread.__name__ == "imread"


def test_exceptions_that_are_kept_cause_no_further_search(monkeypatch, tmp_path):
    kept, path = [], _file(tmp_path, "empty.png", b"")
    for turn in range(3):
        with listening(ROUTES), pytest.raises(robustload.DecodeError) as caught:
            imported_imread(path)
        kept.append(caught.value)
        if not turn:
            gc.collect()
            with ROUTES:
                monkeypatch.setattr(gc, "get_referrers", lambda *_: pytest.fail("searched again"))


def test_the_heap_is_searched_only_if_there_is_an_alias():
    script = """
import gc, cv2
from robustload._rescue import routing
search, gc.get_referrers = gc.get_referrers, None
with routing():
    pass
gc.get_referrers = search
from cv2 import imdecode
with routing():
    assert imdecode is cv2.imdecode
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_dataset_that_holds_an_alias_is_not_kept_alive():
    dataset = rescue_support.Files([], read=cv2.imread)
    dataset.pixels = noise(2, 2)
    vars(dataset)
    pixels = weakref.ref(dataset.pixels)
    with ROUTES:
        assert dataset.read is cv2.imread
    del dataset
    gc.collect()
    assert pixels() is None


def test_each_jpeg_of_a_list_is_rescued(good, odd):
    with listening(ROUTES) as heard:
        images = torchvision.io.decode_jpeg([read_file(good), read_file(odd)])
    assert all(np.array_equal(image.permute(1, 2, 0), PIXELS) for image in images)
    assert [path for *_, path in heard.notes] == [good, odd]


@pytest.mark.parametrize("open_image", [imported_open, lambda path: Image.open(path)])
def test_an_image_past_pillows_limit_is_rescued_and_its_file_closed(open_image, good, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with listening(ROUTES) as heard:
        image = open_image(good)
        assert good not in [file.path for file in psutil.Process().open_files()]
        with listening(ROUTES, fallback=False), pytest.raises(Image.DecompressionBombError):
            open_image(good)
    assert (np.array_equal(image, PIXELS), len(heard.notes)) == (True, 1)


def test_a_reader_that_the_program_replaced_is_wrapped_too(monkeypatch, good):
    message = "Internal error."

    def old_read_image(path, mode=None):
        raise RuntimeError(message)

    monkeypatch.setattr(torchvision.io, "read_image", old_read_image)
    with listening():
        assert torchvision.io.read_image(good).shape == (3, 9, 7)


def test_readers_that_are_first_imported_inside_the_sample_are_reached(odd):
    script = f"""
import sys
from robustload._rescue import routing
assert not {{"numpy", "PIL", "torch"}} & set(sys.modules)
from support import rescue as support
assert not {{"cv2", "imageio", "torchvision"}} & set(sys.modules)
finders = list(sys.meta_path)
with support.listening() as heard:
    shapes = [read({odd!r}).shape for read in support.READS]
assert shapes == [(9, 7, 3)] * 4 and len(heard.notes) == 4
left = [*set(sys.meta_path) - set(finders), sys.modules["imageio.v3"].__spec__.loader]
assert not any(type(one).__module__.startswith("robustload") for one in left)
assert type(sys.modules["cv2"].imread) is type(len)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(rescue_support.__file__).parents[1], check=True
    )


def test_other_threads_are_not_affected_and_the_last_to_leave_undoes_it(odd):
    original, outcomes = Image.open, []
    entered, left = threading.Event(), threading.Event()

    def stay():
        with listening():
            entered.set()
            left.wait(30)
            outcomes.append(Image.open(odd).size)

    thread = threading.Thread(target=stay)
    with ROUTES, ROUTES:
        thread.start()
        assert entered.wait(30)
        with pytest.raises(UnidentifiedImageError):
            Image.open(odd)
    left.set()
    thread.join()
    assert outcomes == [(7, 9)]
    assert Image.open is original
