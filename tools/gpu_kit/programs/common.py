"""What the measurements share: room on the GPU, a process to kill, and the form of a result."""

import json
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gpu_kit.programs import EXIT_DOES_NOT_FIT
from llm_recover.system.units import GIB, format_bytes

# For the contexts and the buffers of the processes that a measurement starts.
_HEADROOM = 3 * GIB
_RECLAIM_SECONDS = 5  # for the driver to free what the last check held


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def require_room(size: int) -> None:
    """End the program unless the GPU has room for `size`."""
    needed = size + _HEADROOM
    _, total = torch.cuda.mem_get_info()
    deadline = time.monotonic() + _RECLAIM_SECONDS
    while (free := free_bytes()) < needed:
        if needed > total or time.monotonic() > deadline:
            has = f"{format_bytes(free)} free of {format_bytes(total)}"
            print(f"it needs {format_bytes(needed)}, and the GPU has {has}", file=sys.stderr)
            sys.exit(EXIT_DOES_NOT_FIT)
        time.sleep(0.1)


def print_result(result: Mapping[str, object]) -> None:
    print(json.dumps(result), flush=True)


class Victim:
    """A process that runs `work(connection, *arguments)` until it is killed."""

    def __init__(self, work: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")  # a forked child could not use CUDA
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=work, args=[theirs, *arguments], daemon=True)
        self._process.start()
        theirs.close()
        self._exited_at: float | None = None
        self._waiter = threading.Thread(target=self._wait, daemon=True)

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    @property
    def has_exited(self) -> bool:
        return self._exited_at is not None

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except EOFError:
            sys.exit("the process that was to be killed ended by itself")

    def kill(self) -> float:
        """Returns when that was, by `perf_counter`, and does not wait."""
        self._waiter.start()
        killed_at = time.perf_counter()
        self._process.kill()
        return killed_at

    def exited_at(self) -> float:
        """When the kernel reported the exit. It waits for that."""
        self._waiter.join()
        assert self._exited_at is not None
        return self._exited_at

    def _wait(self) -> None:
        self._process.join()
        self._exited_at = time.perf_counter()
