import subprocess
import sys

import robustload


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, robustload; print({'torch', 'numpy', 'PIL'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_resolves():
    assert [getattr(robustload, name).__name__ for name in robustload.__all__] == robustload.__all__
