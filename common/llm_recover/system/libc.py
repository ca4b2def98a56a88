"""The functions of the C library that Python does not offer."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)

# Without these, ctypes would cut addresses and sizes to the width of a C int.
_SPAN = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = _SPAN
_libc.mprotect.argtypes = [*_SPAN, ctypes.c_int]
_libc.madvise.argtypes = [*_SPAN, ctypes.c_int]


def call(name: str, *arguments: object) -> int:
    """For a function that returns -1 and sets errno when it fails. That raises `OSError`."""
    result = call_unchecked(name, *arguments)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name} failed: {os.strerror(code)}")
    return result


def call_unchecked(name: str, *arguments: object) -> int:
    """For a function that reports failure in another way, or whose failure does not matter."""
    result: int = getattr(_libc, name)(*arguments)
    return result


def adopt_orphans(is_on: bool = True) -> None:
    """Whether descendants whose parents end become this process's children."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)


@contextmanager
def adopting_orphans() -> Iterator[None]:
    adopt_orphans()
    try:
        yield
    finally:
        adopt_orphans(False)


def trim_heap() -> None:
    """Give the heap's free pages back to the kernel."""
    call_unchecked("malloc_trim", 0)
