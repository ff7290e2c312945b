"""A real FUSE mount that is slow to open files. Its server is in C, to leave the cores free."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CannotMount(Exception):
    pass


@contextmanager
def slow_mount(source: Path, delay_ms: int) -> Iterator[Path]:
    """A read-only view of `source`."""
    with tempfile.TemporaryDirectory() as scratch:
        program, mount = Path(scratch, "server"), Path(scratch, "mount")
        mount.mkdir()
        try:
            flags = subprocess.check_output(
                ["pkg-config", "--cflags", "--libs", "fuse3"], text=True
            )
            code = Path(__file__).with_suffix(".c")
            subprocess.run(["cc", "-O2", code, "-o", program, *flags.split()], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CannotMount("it needs cc, pkg-config, fuse3 and libfuse3-dev") from error
        settings = {**os.environ, "SOURCE": str(source), "DELAY_MS": str(delay_ms)}
        command = [program, "-f", "-o", "ro,max_threads=128", mount]
        with subprocess.Popen(command, env=settings) as server:
            try:
                while not mount.is_mount():
                    if server.poll() is not None:
                        raise CannotMount("this user cannot mount with /dev/fuse")
                    time.sleep(0.02)
                yield mount
            finally:
                server.terminate()  # it unmounts as it ends
