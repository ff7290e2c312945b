"""Build `stand_in.cpp`, and run Python on it: python tests/cuda/stand_in.py ARGUMENTS...

It needs Linux, `g++` and torch's CUDA 13 build. With a real GPU, run tests/loader/test_device.py.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

HERE = Path(__file__).parent
HEADERS = {"nvidia": "cu13/include", "triton": "backends/nvidia/include"}
"""The runtime's, and the compiler's `crt/host_defines.h`, which those include."""


def header_folder(package):
    spec = find_spec(package)
    places = spec.submodule_search_locations if spec else []
    folders = (Path(place, HEADERS[package]) for place in places)
    return next(filter(Path.is_dir, folders), None)


def obstacle():
    """Why the stand-in cannot be built here, or `None`."""
    needs = {
        "Linux": sys.platform == "linux",
        "torch's build for CUDA 13": (torch.version.cuda or "").startswith("13."),
        "the CUDA headers that pip installs with torch": all(map(header_folder, HEADERS)),
        "g++": shutil.which("g++"),
    }
    return next((f"the CUDA stand-in needs {need}" for need in needs if not needs[need]), None)


def build(folder):
    """Returns the environment in which a process gets the stand-in, with torch's own defaults."""
    library = Path(folder, "libcuda.so.1")  # torch opens the driver by this name
    options = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    includes = [f"-I{header_folder(package)}" for package in HEADERS]
    subprocess.run(["g++", *options, *includes, HERE / "stand_in.cpp"], check=True)
    kept = [name for name in os.environ if not name.startswith(("CUDA", "PYTORCH"))]
    return {name: os.environ[name] for name in kept} | {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": str(HERE.parent),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=build(folder)).returncode)
