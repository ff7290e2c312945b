"""A worker that is nothing but its link to this process: it calls the functions that it is sent."""

import ctypes
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import time

from robustload import _platform
from support import system

_handler = logging.StreamHandler()
"""Made before the worker connects, as by a script's call of `logging.basicConfig()`."""
_first_stderr = type(getattr(sys.__stderr__.buffer, "raw", sys.__stderr__.buffer)).__name__


class Linked:
    def __init__(self):
        self.link = _platform.WorkerLink(64)
        self.channel = self.link.channel
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_serve, args=(self.link.child_end,), daemon=True)
        self.process.start()
        self.pid = self.process.pid
        self.link.started(self.pid)

    def call(self, function, *arguments):
        """The worker calls `function(its channel, *arguments)`. This returns once it has begun."""
        self.link.progress[0] = 0
        self.channel.send((function, arguments))
        while not self.link.progress[0]:
            assert self.process.exitcode is None or self.link.progress[0], self.link.last_output()
            self.channel.flush()
            time.sleep(0.005)

    def receive(self):
        return _receive(self.channel)

    def exit(self):
        self.process.join(60)
        assert self.process.exitcode is not None
        return _platform.classify_exit(self.process.exitcode)

    def close(self):
        self.link.close()
        self.process.kill()
        self.process.join()
        self.process.close()


def _receive(channel):
    while not channel.messages:
        _platform.wait([channel], (), 1)
        if not channel.receive() and channel.closed:
            raise SystemExit
    return channel.messages.popleft()


def _serve(child_end):
    channel, progress = _platform.connect(child_end)
    _platform.crash_quietly()
    while True:
        function, arguments = _receive(channel)
        progress[0] = 1
        function(channel, *arguments)
        while channel.unsent:
            _platform.wait((), [channel], 1)
            channel.flush()


def echo(channel, value):
    channel.send(value)


def own_pid(channel):
    channel.send((os.getpid(), sys.prefix))


def segfault(_):
    os.write(2, b"last words\n")
    system.segfault()


def abort(_):
    os.abort()


def leave(_):
    os._exit(7)


def survive_an_access_violation(_):
    try:
        ctypes.string_at(8)
    except OSError:
        return


def sleep(_):
    time.sleep(600)


def hang_with_the_gil(_):
    system.hang_with_the_gil()


def share(channel, count, padding=0):
    """Buffer n is filled with the byte n."""
    for number in range(count):
        buffer, token = _platform.SharedBuffer.create(65536, channel)
        ctypes.memset(buffer.address, number, buffer.size)
        channel.send((token, bytes(padding)))


def log(channel, text):
    _handler.emit(logging.makeLogRecord({"msg": text}))
    print(text, file=sys.stderr)
    channel.send(_first_stderr)


def start_a_program(channel):
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    channel.send(program.pid)


def increment(channel, pickled):
    with _platform.taking_over(channel):
        value = pickle.loads(pickled)
    with value.get_lock():
        value.value += 1
    channel.send(None)
