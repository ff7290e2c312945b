"""Workers that are not forked from the test's own process."""

import json
import multiprocessing

from support.loader import start_script

NEW_PROCESS = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
"""Both get the dataset in the same way, and a fork server imports torch once for all tests."""


def run_script(folder, source, **options):
    """The JSON on a script's last line of output, and what it wrote to stderr."""
    with start_script(folder, source, cwd=folder, **options) as script:
        out, errors = script.communicate()
    assert script.returncode == 0, errors
    return json.loads(out.splitlines()[-1]), errors
