import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg
from support.images import INDICES, PALETTE, read, specimens

from robustload import DecodeError
from robustload._images import chain

JPEG, PIXELS = specimens()["JPEG-colour"]


def test_the_loader_hears_of_the_file_and_of_each_decoder(listener, tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(JPEG)
    read(path)
    assert listener.reads == [(str(path), None), (str(path), "simplejpeg"), (str(path), None)]


def test_a_banned_decoder_is_skipped_and_the_file_is_not_blamed(listener):
    listener.bans.add("simplejpeg")
    np.testing.assert_array_equal(read(JPEG), PIXELS)
    assert {decoder for _, decoder in listener.reads} == {None, "pillow"}
    listener.bans.update(chain.decoders_for(JPEG))
    with pytest.raises(DecodeError, match="pillow: skipped") as refused:
        read(JPEG)
    assert not refused.value._damaged


def test_storage_errors_pass_as_they_are(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        read(tmp_path / "absent.png")
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        read(tmp_path)


def test_a_decoder_out_of_memory_is_not_a_damaged_file(listener, monkeypatch):
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *_, **__: bytes(1 << 60))
    with pytest.raises(MemoryError):
        read(JPEG)
    assert listener.reads[-1] == (None, None)


def test_a_result_that_contradicts_the_header_is_passed_over(monkeypatch):
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *_, **__: PIXELS[:9])
    assert chain.decode(JPEG).decoder == "pillow"


def test_a_decoder_cannot_be_run_on_what_it_gets_wrong():
    with pytest.raises(DecodeError, match="pillow is no decoder for this TIFF"):
        chain.decode(specimens()["TIFF-3uint16-raw"][0], decoder="pillow")


def test_raw_gives_indices_and_their_palette():
    decoded = chain.decode(specimens()["PNG-palette"][0], raw=True)
    np.testing.assert_array_equal(decoded.pixels, INDICES)
    np.testing.assert_array_equal(decoded.header.palette, PALETTE)


def test_threads_do_not_disturb_each_other():
    files = list(specimens().values())
    with ThreadPoolExecutor(6) as pool:
        images = pool.map(lambda file: read(file[0], dtype=None, page=0), files)
    for image, (_, expected) in zip(images, files, strict=True):
        np.testing.assert_array_equal(image, expected)


@pytest.mark.slow
def test_missing_and_broken_decoders_only_shorten_the_chain_and_torch_is_not_needed(tmp_path):
    (tmp_path / "simplejpeg.py").write_text("raise RuntimeError('built for another numpy')")
    for name in ("JPEG-colour", "PNG-3x2-0", "AVIF-3x10"):
        (tmp_path / name).write_bytes(specimens()[name][0])
    script = """
import sys
sys.modules["imagecodecs"] = sys.modules["torch"] = None
from robustload._images.chain import decode
print(decode("JPEG-colour").decoder, decode("PNG-3x2-0").decoder)
try:
    decode("AVIF-3x10")
except OSError as error:
    print(error._damaged, "imagecodecs: not available" in str(error))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (run.stdout.split(), run.stderr) == ([b"pillow", b"pillow", b"False", b"True"], b"")
