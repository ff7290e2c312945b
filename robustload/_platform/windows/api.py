"""The functions of kernel32 that this package calls. Each raises `OSError` when it fails."""

import ctypes
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, INT, LPCWSTR, LPVOID, UINT
from typing import Any

THIS_PROCESS = NO_FILE = -1
PROCESS_TERMINATE, PROCESS_DUP_HANDLE, PROCESS_SET_QUOTA = 0x1, 0x40, 0x100
_SAME_ACCESS = 0x2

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
GetErrorMode = _declare("GetErrorMode", UINT, can_fail=False)
GlobalMemoryStatusEx = _declare("GlobalMemoryStatusEx", BOOL, LPVOID)
MapViewOfFile = _declare("MapViewOfFile", LPVOID, HANDLE, *[DWORD] * 3, c_size_t)
OpenProcess = _declare("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
RegisterWaitForSingleObject = _declare(
    "RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD
)
SetConsoleCtrlHandler = _declare("SetConsoleCtrlHandler", BOOL, LPVOID, BOOL, can_fail=False)
SetErrorMode = _declare("SetErrorMode", UINT, UINT, can_fail=False)
SetEvent = _declare("SetEvent", BOOL, HANDLE)
SetInformationJobObject = _declare("SetInformationJobObject", BOOL, HANDLE, INT, LPVOID, DWORD)
SwitchToThread = _declare("SwitchToThread", BOOL, can_fail=False)
TerminateProcess = _declare("TerminateProcess", BOOL, HANDLE, UINT)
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
