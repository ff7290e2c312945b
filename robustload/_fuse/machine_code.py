"""Compile the kernel once for a machine, keep it in the user's cache folder, and load it.

numba needs 1 s to be imported and to read its own cache, in every process. So it serves only as the
compiler, and the object code is loaded by llvmlite alone, in 0.04 s.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_SOURCE = Path(__file__).with_name("kernel.py")
_SYMBOL = "robustload_kernel"
_NUMBA_CALL = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_char_p
)
"""numba's convention: places for the result and for an exception come before the arguments."""


class NoKernel(Exception):
    """Its text says why, as the end of a sentence."""


def load(may_compile: bool) -> Callable[[int, bytes], object]:
    """A function that takes the number of one of the kernel's tasks, and its packed arguments."""
    if find_spec("numba") is None:
        raise NoKernel("numba is not installed (`pip install 'robustload[fast]'`)")
    import llvmlite
    import llvmlite.binding as llvm
    from platformdirs import user_cache_path

    llvm.check_jit_execution()  # SELinux may forbid it
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    triple = llvm.get_process_triple()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)
    made_for = f"{llvmlite.__version__} {triple} {cpu} {features}".encode()
    name = xxh3_128_hexdigest(_SOURCE.read_bytes() + made_for)
    file = user_cache_path("robustload", appauthor=False) / f"kernel-{name}.o"
    if (code := _read(file)) is None:
        if not may_compile:
            raise NoKernel(f"it is not in {file.parent} (`robustload doctor` compiles it)")
        _write(file, code := _compile(llvm, machine))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function, unused = _NUMBA_CALL(engine.get_function_address(_SYMBOL)), (ctypes.c_int64 * 1)()
    engine.detach()  # the code stays for as long as the process
    return lambda task, arguments: function(unused, unused, task, arguments)


def _compile(llvm: Any, machine: Any) -> bytes:
    """numba runs in a process of its own, away from the program's settings, log and memory."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    settings["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    command = [sys.executable, "-P", str(_SOURCE)]
    done = subprocess.run(command, env=settings, input="", capture_output=True, text=True)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise NoKernel(f"numba could not compile it ({said})")
    symbol, _, assembly = done.stdout.partition("\n")
    module = llvm.parse_assembly(assembly)
    for value in (*module.functions, *module.global_variables):
        if value.name == symbol:
            value.name = _SYMBOL
        elif not value.is_declaration:
            value.linkage = "internal"
        elif not value.name.startswith("llvm."):  # LLVM would end a process that lacks it
            raise NoKernel(f"this numba makes it depend on {value.name}")
    return bytes(machine.emit_object(module))


def _read(file: Path) -> bytes | None:
    """The code in a file, which begins with its digest."""
    with suppress(OSError):
        stored = file.read_bytes()
        if stored[:16] == xxh3_128_digest(stored[16:]):
            return stored[16:]
    return None


def _write(file: Path, code: bytes) -> None:
    with suppress(OSError):  # forked workers still inherit the loaded code
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            (draft := Path(folder, file.name)).write_bytes(xxh3_128_digest(code) + code)
            os.replace(draft, file)
