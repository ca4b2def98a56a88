"""A folder in memory that is mounted nowhere, and so ends with this process. It needs root."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llm_recover.system import libc

# These system calls have one number on every architecture.
_FSOPEN = 430
_FSCONFIG = 431
_FSMOUNT = 432
_CLOSE_ON_EXEC = 1
_SET_STRING = 1
_CREATE = 6


@contextmanager
def private_folder() -> Iterator[Path]:
    with ExitStack() as opened:
        settings = libc.call("syscall", _FSOPEN, b"tmpfs", _CLOSE_ON_EXEC)
        opened.callback(os.close, settings)
        libc.call("syscall", _FSCONFIG, settings, _SET_STRING, b"mode", b"0700", 0)
        with suppress(OSError):  # where the kernel has them, they are filled five times as fast
            libc.call("syscall", _FSCONFIG, settings, _SET_STRING, b"huge", b"within_size", 0)
        libc.call("syscall", _FSCONFIG, settings, _CREATE, None, None, 0)
        folder = libc.call("syscall", _FSMOUNT, settings, _CLOSE_ON_EXEC, 0)
        opened.callback(os.close, folder)
        yield Path(f"/proc/{os.getpid()}/fd/{folder}")
