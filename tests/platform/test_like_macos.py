"""The path that macOS takes, on Linux. like_macos/sitecustomize.py says what is imitated."""

from pathlib import Path

import pytest
from support.system import start_python

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.needs("linux")
def test_links_and_training_work_without_linuxs_extras(tmp_path):
    files = HERE / "test_link.py", HERE / "test_training.py"
    options = "--like-macos", "-p", "no:cacheprovider", "--basetemp", tmp_path
    tests = start_python("-m", "pytest", *options, "-k", "not ctrl_c and not robust_", *files)
    out, err = tests.communicate()
    assert tests.returncode == 0, out + err
