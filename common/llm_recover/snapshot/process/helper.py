"""How the snapshot's helper programs report. They keep heavy work out of the gateway's process."""

import os
import sys
import traceback
from collections.abc import Callable

from llm_recover.errors import RecoverError, SnapshotError, UnusableSnapshotError
from llm_recover.system import libc
from llm_recover.system.units import MIB

_UNUSABLE = 3  # the exit status for an `UnusableSnapshotError`
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", f"llm_recover.snapshot.{module}", *map(str, arguments)]


def keep_freed_memory() -> None:
    """By default each block would get fresh pages from the kernel, which costs more than LZ4."""
    for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        libc.call_unchecked("mallopt", setting, 32 * MIB)


def say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode(errors="replace"))


def run(work: Callable[[], None]) -> None:
    """In any thread, a failure ends the program at once, with the reason as its last line."""
    try:
        work()
    except BaseException as error:
        expected = isinstance(error, RecoverError | OSError)
        say(f"error: {error if expected else ascii(traceback.format_exc())}")
        os._exit(_UNUSABLE if isinstance(error, UnusableSnapshotError) else 1)


def failure(status: int, output: list[str]) -> SnapshotError:
    """The error that `run` reported, from the program's exit status and output."""
    reasons = [line.removeprefix("error: ") for line in output if line.startswith("error: ")]
    reason = reasons[0] if reasons else f"a helper ended with status {status}: {output[-1:]}"
    if status == _UNUSABLE:
        return UnusableSnapshotError(reason)
    return SnapshotError(reason)
