"""A worker's tie to its parent, on whichever system this is. Nothing here imports torch."""

import ctypes
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import psutil
import pytest
from support import linked, system
from support.linked import Linked
from support.system import OWN_CONSOLE, has_ended, start_script

from robustload import _platform
from robustload._faults.crash_report import innermost_frames

TWICE = "é Ж\n" * 2


@pytest.fixture
def worker():
    worker = Linked()
    yield worker
    worker.close()


def attach(worker):
    token, _ = worker.receive()
    return _platform.SharedBuffer.attach(token, worker.channel).view()


def test_a_crash_is_named_and_leaves_its_stack_and_last_words(worker):
    worker.call(linked.segfault)
    exit = worker.exit()
    assert (exit.signal, exit.from_outside) == (system.SEGFAULT, False)
    assert system.SEGFAULT in exit.words
    assert innermost_frames(worker.link.stack()).split("\n")[0].endswith("in segfault")
    assert worker.link.last_output().startswith("last words\n")


@pytest.mark.parametrize(
    ("ending", "words"), [(linked.abort, ("SIGABRT", "abort()")), (linked.leave, ("code 7",))]
)
def test_an_abort_or_an_exit_leaves_its_stack(worker, ending, words):
    worker.call(ending)
    assert any(word in worker.exit().words for word in words)
    assert f"in {ending.__name__}\n" in innermost_frames(worker.link.stack())


def test_a_kill_is_not_the_workers_own_doing(worker):
    worker.call(linked.sleep)
    psutil.Process(worker.pid).kill()
    assert worker.exit().from_outside


@pytest.mark.needs("windows")
def test_an_exception_that_a_library_handled_is_not_taken_for_the_crash(worker):
    worker.call(linked.survive_an_access_violation)
    worker.call(linked.leave)
    assert worker.exit().code == 7
    assert "in leave" in worker.link.stack()
    assert "survive" not in worker.link.stack()


@pytest.mark.slow
def test_a_hang_that_holds_the_gil_gives_up_its_stack(worker):
    worker.call(linked.hang_with_the_gil)
    time.sleep(0.5)
    worker.link.abort()
    worker.exit()
    assert innermost_frames(worker.link.stack()).split("\n")[0].endswith("in hang_with_the_gil")


@pytest.mark.slow
def test_a_worker_shows_its_stack_and_goes_on(worker):
    worker.call(linked.sleep)
    time.sleep(0.2)
    for _ in range(2):
        assert innermost_frames(worker.link.live_stack()).count("in sleep") == 1
    assert worker.process.is_alive()
    worker.link.kill()
    worker.exit()
    assert worker.link.stack() == ""


def test_what_a_worker_sent_before_it_died_still_arrives(worker):
    worker.call(linked.share, 5)
    worker.call(linked.segfault)
    worker.exit()
    worker.channel.send("a task that nobody reads")
    assert [set(attach(worker)) for _ in range(5)] == [{number} for number in range(5)]


@pytest.mark.slow
def test_buffers_and_messages_keep_their_order_through_a_full_socket(worker):
    worker.call(linked.share, 100, 100_000)
    time.sleep(0.5)
    assert [attach(worker)[-1] for _ in range(100)] == list(range(100))
    large = os.urandom(5 * 2**20)
    worker.call(linked.echo, large)
    assert worker.receive() == large


@pytest.mark.needs("posix")
def test_a_buffer_is_memory_with_no_name_that_no_program_inherits(worker):
    worker.call(linked.share, 1)
    worker.receive()
    (descriptor,) = worker.channel.incoming
    assert not os.get_inheritable(descriptor)
    assert os.fstat(descriptor).st_nlink == 0
    if sys.platform == "linux":
        where = os.readlink(f"/proc/self/fd/{descriptor}")
        assert where.startswith("/memfd:" if system.LINUX else "/dev/shm/")


@pytest.mark.needs("windows")
def test_a_buffer_that_was_never_attached_is_freed_with_its_link(worker):
    def is_open(handle):
        flags = ctypes.byref(ctypes.c_uint32())
        return bool(ctypes.windll.kernel32.GetHandleInformation(ctypes.c_void_p(handle), flags))

    worker.call(linked.share, 3)
    worker.call(linked.leave)
    worker.exit()
    handles = list(filter(None, worker.channel._slots))
    assert list(map(is_open, handles)) == [True] * 3
    worker.link.close()
    assert list(map(is_open, handles)) == [False] * 3


@pytest.mark.slow
def test_a_link_leaves_nothing_behind(tmp_path, monkeypatch):
    def use():
        worker = Linked()
        worker.call(linked.share, 3)
        attach(worker)
        worker.close()
        gc.collect()
        return system.handles()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert use() == use()
    assert list(tmp_path.iterdir()) == []


def test_a_running_worker_can_be_handed_a_lock_and_a_shared_value(worker):
    value = multiprocessing.get_context("spawn").Value("i", 41)
    with _platform.handing_over(worker.process, worker.channel):
        pickled = bytes(ForkingPickler.dumps(value))
    worker.call(linked.increment, pickled)
    worker.receive()
    assert value.value == 42


@pytest.mark.slow
def test_a_program_that_a_worker_started_outlives_it_as_under_torch(worker):
    worker.call(linked.start_a_program)
    program = psutil.Process(worker.receive())
    worker.link.close()
    worker.exit()
    assert not has_ended(program, 0.5)


def test_one_wait_covers_more_channels_than_windows_has_wait_objects():
    pairs = [list(map(_platform.Channel, socket.socketpair())) for _ in range(70)]
    readers = [reader for reader, _ in pairs]
    assert _platform.wait(readers, (), 0) == _platform.wait((), (), 0) == []
    pairs[-1][1].send("last")
    assert _platform.wait(readers, (), 10) == readers[-1:]
    for pair in pairs:
        for channel in pair:
            channel.close()


def in_a_venv(folder):
    """On Windows its python.exe is a launcher, which runs the interpreter in a job of its own."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("[Ll]ib/**/site-packages"))
    project = Path(_platform.__file__).parents[2]
    (packages / "outer.pth").write_text(f"{Path(psutil.__file__).parents[1]}\n{project}\n")
    return str(folder / ("Scripts/python.exe" if system.WINDOWS else "bin/python"))


@pytest.mark.slow
def test_in_a_venv_a_worker_that_holds_the_gil_dies_with_its_killed_parent(tmp_path):
    script = """
        import os, sys, time
        from support import linked

        if __name__ == "__main__":
            worker = linked.Linked()
            worker.call(linked.own_pid)
            assert worker.receive() == (worker.pid, sys.prefix) != (worker.pid, sys.base_prefix)
            worker.call(linked.hang_with_the_gil)
            time.sleep(0.2)
            print(os.getpid(), worker.pid, flush=True)
            time.sleep(600)
    """
    with start_script(tmp_path, script, python=in_a_venv(tmp_path / "venv")) as program:
        pids = program.stdout.readline().split()
        assert pids, program.stderr.read()
        parent, worker = (psutil.Process(int(pid)) for pid in pids)
        parent.kill()
        assert has_ended(worker)


@pytest.mark.slow
def test_ctrl_c_reaches_the_main_process_alone(tmp_path):
    script = """
        import time
        from support import linked, system

        if __name__ == "__main__":
            worker = linked.Linked()
            worker.call(linked.echo, "before")
            try:
                system.press_ctrl_c()
                time.sleep(60)
            except KeyboardInterrupt:
                time.sleep(0.5)
                worker.call(linked.echo, "after")
                print(worker.receive(), worker.receive(), repr(worker.link.last_output()))
    """
    assert start_script(tmp_path, script, **OWN_CONSOLE).communicate() == ("before after ''\n", "")


@pytest.mark.needs("windows")
def test_a_worker_with_a_console_can_log_and_is_heard_in_our_code_page(tmp_path):
    script = """
        import ctypes, msvcrt, os
        from support import linked

        if __name__ == "__main__":
            console = msvcrt.get_osfhandle(os.open("CONOUT$", os.O_RDWR))
            os.set_handle_inheritable(console, True)
            ctypes.windll.kernel32.SetStdHandle(-12, ctypes.c_void_p(console))
            worker = linked.Linked()
            worker.call(linked.log, "é Ж")
            print(worker.receive(), ascii(worker.link.last_output()))
            worker.link.forward_output()
    """
    options = {"env": {"PYTHONIOENCODING": "cp850"}, "encoding": "cp850", **OWN_CONSOLE}
    out, err = start_script(tmp_path, script, **options).communicate()
    assert out == f"_WindowsConsoleIO {TWICE!a}\n", err
    assert err == TWICE.replace("Ж", "\\u0416")
