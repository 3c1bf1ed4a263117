"""`LockFileEx`. Unlike `msvcrt.locking` it can share, and needs no seek for threads to race."""

import ctypes
import msvcrt
import sys
from ctypes.wintypes import DWORD, HANDLE, LPVOID

# Tells mypy to check the rest only for Windows.
assert sys.platform == "win32"

_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION, _NOT_LOCKED = 33, 158


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.LockFileEx.argtypes = (HANDLE, DWORD, DWORD, DWORD, DWORD, ctypes.POINTER(_Overlapped))
_kernel32.UnlockFileEx.argtypes = (HANDLE, DWORD, DWORD, DWORD, ctypes.POINTER(_Overlapped))


def lock_bytes(fd: int, start: int, length: int, shared: bool) -> bool:
    """False if another handle is in the way."""
    flags = _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE)
    handle = msvcrt.get_osfhandle(fd)
    if _kernel32.LockFileEx(handle, flags, 0, length, 0, _Overlapped(offset=start)):
        return True
    _raise_unless(_LOCK_VIOLATION)
    return False


def unlock_bytes(fd: int, start: int, length: int) -> None:
    """As on POSIX, letting go of what is not held is no error."""
    handle = msvcrt.get_osfhandle(fd)
    if not _kernel32.UnlockFileEx(handle, 0, length, 0, _Overlapped(offset=start)):
        # Windows says the first, and Wine the second.
        _raise_unless(_NOT_LOCKED, _LOCK_VIOLATION)


def _raise_unless(*expected: int) -> None:
    if (code := ctypes.get_last_error()) not in expected:
        raise ctypes.WinError(code)
