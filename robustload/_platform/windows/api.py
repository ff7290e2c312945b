"""The functions of kernel32 that this package calls. Each raises `OSError` when it fails."""

import ctypes
import struct
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, INT, LPCWSTR, LPVOID
from typing import Any

THIS_PROCESS = NO_FILE = -1
PROCESS_TERMINATE, PROCESS_DUP_HANDLE, PROCESS_SET_QUOTA = 0x1, 0x40, 0x100
_SAME_ACCESS, _EXTENDED_LIMITS = 0x2, 9
_NO_CRASH_DIALOG, _CHILDREN_LEAVE, _KILL_ON_CLOSE = 0x400, 0x1000, 0x2000

# `ctypes.windll` is shared with other libraries, which declare the same functions otherwise.
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _raise_on_zero(result: Any, *_: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _declare(name: str, result: Any, *arguments: Any, can_fail: bool = True) -> Any:
    function = _kernel32[name]
    function.restype, function.argtypes = result, arguments
    if can_fail:
        function.errcheck = _raise_on_zero
    return function


AssignProcessToJobObject = _declare("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CloseHandle = _declare("CloseHandle", BOOL, HANDLE)
CreateEvent = _declare("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFile = _declare(
    "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, can_fail=False
)
CreateFileMapping = _declare("CreateFileMappingW", HANDLE, HANDLE, LPVOID, *[DWORD] * 3, LPCWSTR)
CreateJobObject = _declare("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
GlobalMemoryStatusEx = _declare("GlobalMemoryStatusEx", BOOL, LPVOID)
MapViewOfFile = _declare("MapViewOfFile", LPVOID, HANDLE, *[DWORD] * 3, c_size_t)
OpenProcess = _declare("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
RegisterWaitForSingleObject = _declare(
    "RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD
)
SetConsoleCtrlHandler = _declare("SetConsoleCtrlHandler", BOOL, LPVOID, BOOL, can_fail=False)
SetEvent = _declare("SetEvent", BOOL, HANDLE)
SetInformationJobObject = _declare("SetInformationJobObject", BOOL, HANDLE, INT, LPVOID, DWORD)
UnmapViewOfFile = _declare("UnmapViewOfFile", BOOL, LPVOID, can_fail=False)
_DuplicateHandle = _declare("DuplicateHandle", BOOL, *[HANDLE] * 3, LPVOID, DWORD, BOOL, DWORD)

c_runtime = ctypes.CDLL("ucrtbase")
"""The C library that Python itself uses."""


def give_handle(handle: int, process: int, address: int) -> None:
    """Give another process a copy of a handle. The system writes the copy's value to `address`."""
    _DuplicateHandle(THIS_PROCESS, handle, process, address, 0, False, _SAME_ACCESS)


def take_handle(process: int, handle: int) -> int:
    """This process's own copy of a handle that another process has."""
    copy = HANDLE()
    _DuplicateHandle(process, handle, THIS_PROCESS, ctypes.byref(copy), 0, False, _SAME_ACCESS)
    return copy.value or 0


def commit_room() -> tuple[int, int]:
    """The commit limit, past which Windows gives error 1455, and the bytes that are free of it."""
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
    GlobalMemoryStatusEx(status)
    return status[3], status[4]


def kill_on_close(job: int) -> None:
    """The job's process, but none that it starts, is killed when the job's handle closes."""
    flags = _KILL_ON_CLOSE | _CHILDREN_LEAVE | _NO_CRASH_DIALOG
    limits = struct.pack("16xI124x", flags)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))


def add_to_job(job: int, pid: int) -> None:
    process = OpenProcess(PROCESS_SET_QUOTA | PROCESS_TERMINATE, False, pid)
    try:
        AssignProcessToJobObject(job, process)
    finally:
        CloseHandle(process)
