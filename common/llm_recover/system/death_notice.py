"""Learn of another process's death at once.

The kernel reports an exit only after it has torn down the process's memory, which takes
hundreds of milliseconds for an engine. It releases the robust mutexes that the process held
before that, within a millisecond.
"""

import ctypes
import errno
import mmap
import os

_PROCESS_SHARED = _ROBUST = 1
_libc = ctypes.CDLL(None)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


def _mutex_in(page: mmap.mmap) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))


class DeathNotice:
    """Held by the thread that creates it. Both must last until `withdraw` or the process's end."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("llm-recover-death-notice")
        os.ftruncate(self.descriptor, mmap.PAGESIZE)
        self._page = mmap.mmap(self.descriptor, mmap.PAGESIZE)
        mutex, attributes = _mutex_in(self._page), ctypes.create_string_buffer(64)
        _check(_libc.pthread_mutexattr_init(attributes))
        _check(_libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED))
        _check(_libc.pthread_mutexattr_setrobust(attributes, _ROBUST))
        _check(_libc.pthread_mutex_init(mutex, attributes))
        _check(_libc.pthread_mutex_lock(mutex))

    def withdraw(self) -> None:
        _check(_libc.pthread_mutex_unlock(_mutex_in(self._page)))
        self._page.close()
        os.close(self.descriptor)


def wait_for_death(descriptor: int) -> bool:
    """Block until the notice's holder dies, or withdraws it (False). Closes `descriptor`."""
    try:
        page = mmap.mmap(descriptor, mmap.PAGESIZE)
    finally:
        os.close(descriptor)
    with page:
        code: int = _libc.pthread_mutex_lock(_mutex_in(page))
        if code != errno.EOWNERDEAD:
            _check(code)
        # Locking put the mutex on this thread's robust list; it must leave before its page.
        _libc.pthread_mutex_unlock(_mutex_in(page))
    return code == errno.EOWNERDEAD
