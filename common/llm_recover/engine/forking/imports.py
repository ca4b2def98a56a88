"""Imports modules for as long as that leaves the process fit to be forked.

Whether a module starts the CUDA driver or a thread shows only once it has, and cannot be undone. So
a copy of the process waits during each import, and goes on in its place if the import did harm.
"""

import ctypes
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

_DRIVER = "libcuda.so.1"
_NOT_INITIALIZED = 3  # what cuInit returns in the child of a process that has started the driver


def import_harmless(modules: Iterable[str]) -> None:
    """It may return in another process than it was called in."""
    for module in modules:
        reading_end, writing_end = os.pipe()
        copy = os.fork()
        if copy == 0:
            os.close(writing_end)
            harm = os.read(reading_end, 4096).decode(errors="replace") or "it crashes"
            os.close(reading_end)
            print(f"each process will import {module} by itself: {harm}", flush=True)
            continue
        if harm_done := _harm_of_importing(module):
            os.write(writing_end, harm_done.encode(errors="replace"))
            os._exit(0)
        os.kill(copy, signal.SIGKILL)
        os.waitpid(copy, 0)
        os.close(reading_end)
        os.close(writing_end)


def _harm_of_importing(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except BaseException as error:  # an engine that needs the module will say more
        return f"it raises {traceback.format_exception_only(error)[-1].strip()[:1000]}"
    # First, since the fork in there ends the threads of libraries that are prepared for one.
    if _has_started_driver():
        return "it starts the CUDA driver"
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        return "it starts a thread"
    return None


def _has_started_driver() -> bool:
    """A child asks, since the question starts the driver."""
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that the answer wakes no GPU
        try:
            os._exit(ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD).cuInit(0) == _NOT_INITIALIZED)
        finally:
            os._exit(0)  # the driver's library is not even loaded
    return os.waitpid(child, 0)[1] != 0
