"""Learn of another process's death at once.

The kernel reports an exit only after it has torn down the process's memory, which takes
hundreds of milliseconds for an engine. It releases the robust mutexes that the process held
before that, within a millisecond.
"""

import ctypes
import errno
import mmap
import os

from llm_recover.system import libc, scarcity

_PTHREAD_PROCESS_SHARED = 1
_PTHREAD_MUTEX_ROBUST = 1
_ATTRIBUTES_BYTES = 64  # more than a pthread_mutexattr_t takes on any architecture


def _pthread(function: str, *arguments: object) -> None:
    """These functions return their error's number."""
    if code := libc.call_unchecked(f"pthread_{function}", *arguments):
        raise OSError(code, os.strerror(code))


def _mutex_in(page: mmap.mmap) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))


class DeathNotice:
    """Held by the thread that creates it. Both must last until `withdraw` or the process's end."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("llm-recover-death-notice")
        os.ftruncate(self.descriptor, mmap.PAGESIZE)
        self._page = mmap.mmap(self.descriptor, mmap.PAGESIZE)
        mutex = _mutex_in(self._page)
        attributes = ctypes.create_string_buffer(_ATTRIBUTES_BYTES)
        _pthread("mutexattr_init", attributes)
        _pthread("mutexattr_setpshared", attributes, _PTHREAD_PROCESS_SHARED)
        _pthread("mutexattr_setrobust", attributes, _PTHREAD_MUTEX_ROBUST)
        _pthread("mutex_init", mutex, attributes)
        _pthread("mutex_lock", mutex)

    def withdraw(self) -> None:
        _pthread("mutex_unlock", _mutex_in(self._page))
        self._page.close()
        os.close(self.descriptor)


def wait_for_death(descriptor: int) -> bool:
    """Block until the notice's holder dies, or withdraws it (False). Closes `descriptor`."""
    try:
        page = scarcity.retry_blocking(lambda: mmap.mmap(descriptor, mmap.PAGESIZE))  # it dups
    finally:
        os.close(descriptor)
    with page:
        code = libc.call_unchecked("pthread_mutex_lock", _mutex_in(page))
        if code not in (0, errno.EOWNERDEAD):
            raise OSError(code, os.strerror(code))
        # Locking put the mutex on this thread's robust list, which must not point to a closed page.
        libc.call_unchecked("pthread_mutex_unlock", _mutex_in(page))
    return code == errno.EOWNERDEAD
