"""Names, records and error codes, where the systems differ. Nothing here imports torch."""

import ctypes
import os
import subprocess
import sys
import threading

import pytest

from robustload import _platform
from robustload._faults import classify, store
from robustload._faults.known import KnownFaults
from robustload._faults.quarantine import Entry, Quarantine
from robustload._scan.stored import user_line

windows = pytest.mark.needs("windows")


@windows
@pytest.mark.parametrize(
    "spellings",
    [
        [r"C:\Data\Ärger\a.png", "c:/data/äRGER/A.PNG", r"\\?\C:\Data\Ärger\a.png"],
        [r"C:\Data\a.png", r"C:\Data\x\..\.\\a.png"],
        [r"\\Server\Share\a.png", "//server/share/a.png", r"\\?\UNC\server\share\a.png"],
    ],
)
def test_every_spelling_of_a_file_has_one_entry(spellings, tmp_path):
    (entry,) = {Quarantine(tmp_path).file_for(path) for path in spellings}
    assert entry != Quarantine(tmp_path).file_for(spellings[0] + "2")
    assert _platform.path_key(r"C:\a.png") != _platform.path_key(r"D:\a.png")


@windows
def test_a_quoted_folder_reaches_a_command_whole():
    folder = "C:\\my data\\"
    line = f'"{sys.executable}" -c "import sys; print(sys.argv[1:])" {_platform.quote(folder)} next'
    assert subprocess.check_output(line, input="", text=True) == f"{[folder, 'next']}\n"


@pytest.mark.needs("posix")
def test_letter_case_and_backslashes_tell_files_apart_on_posix():
    assert len(set(map(_platform.path_key, ["/d/a.png", "/d/A.png", "/d\\a.png"]))) == 3
    assert {_platform.path_key(path) for path in ("/d//a", "/d/x/../a", "/d/a/")} == {"/d/a"}


def test_a_record_is_replaced_although_another_reader_has_it_open(tmp_path):
    file = tmp_path / "record.json"
    store.write_record(file, {"format": 1, "number": 1})
    with file.open() as reader:
        threading.Timer(0.05, reader.close).start()
        store.write_record(file, {"format": 1, "number": 2})
    assert store.read_record(file, 1)["number"] == 2
    assert os.listdir(tmp_path) == [file.name]


def test_an_entry_that_another_rank_rewrites_is_read_again(tmp_path):
    image = tmp_path / "a.png"
    image.write_bytes(b"bad")
    known = KnownFaults()
    known.use(tmp_path / "q")
    for message in ("first", "and second"):
        facts = str(image), 3, image.stat().st_mtime_ns, "crash", "skipped", message
        Quarantine(tmp_path / "q").add(Entry(*facts, keep_out=True))
        known.refresh()
        assert known.file(str(image)).message == message


def test_a_script_whose_name_is_not_ascii_is_found_in_a_stack(tmp_path):
    script = tmp_path / "José Ж.py"
    script.write_text("crash()\n")
    escaped = str(script).encode("ascii", "backslashreplace").decode()
    stack = f'Current thread 0x1 (most recent call first):\n  File "{escaped}", line 1 in f\n'
    assert user_line(stack) == f"{script}, line 1, in f: crash()"


@windows
@pytest.mark.parametrize(
    ("code", "cause"),
    [(1455, "memory"), (8, "memory"), (32, "storage"), (53, "storage"), (64, "storage"),
     (2, "missing"), (5, "permission"), (123, "exception")],
)  # fmt: skip
def test_a_windows_error_has_its_cause(code, cause):
    assert classify.cause_of(ctypes.WinError(code)) == cause


@windows
@pytest.mark.parametrize(
    "text",
    [
        "Couldn't open shared file mapping: <torch_1_2_3>, error code: <1455>",
        "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you ",
    ],
)
def test_torchs_own_words_for_a_full_paging_file_are_understood(text):
    assert classify.cause_of(RuntimeError(text)) == "memory"


@windows
@pytest.mark.parametrize(
    ("code", "words", "from_outside"),
    [
        (0xC0000005, "died of an access violation (0xC0000005)", False),
        (0xC00000FD, "died of a stack overflow (0xC00000FD)", False),
        (0xC000012D, "died of a full paging file (0xC000012D)", True),
        (0xC0001234, "exited with code 0xC0001234", False),
        (1, "exited with code 1", False),
        (-15, "was terminated", True),
    ],
)
def test_an_exit_code_is_named(code, words, from_outside):
    assert _platform.classify_exit(code)[2:] == (words, from_outside)


def test_the_machines_figures_are_plausible():
    room = _platform.memory_room()
    assert 0 < room.free <= room.total and room.total > 2**28
    assert 2**20 < _platform.memory_use().private < 2**36
    assert 2**20 < _platform.peak_memory() < 2**36
    assert 1 <= _platform.cores() <= os.cpu_count()
