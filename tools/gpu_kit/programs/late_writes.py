"""`queued` or `running`: how long a killed process's kernels go on writing to shared pages.

The process has a full queue of short kernels, or one that would run for many seconds. This one
maps the same pages, and reads the word that they keep changing. It fails if that changes after
the supervisor's own fence has passed, since the next engine would have the pages by then.
"""

import asyncio
import ctypes
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import torch
from cuda.bindings import driver

from gpu_kit.programs.common import Victim, print_result, require_room
from llm_recover.memory import open_backend
from llm_recover.memory.backend import Access, Backend, Handle, map_and_release
from llm_recover.pytorch.device.storage import device_name, storage_at
from llm_recover.supervisor.kv.fence import Fence
from llm_recover.system.units import MIB

_SIZE = 256 * MIB  # filling it takes much longer than a launch, so the queue grows
_CHANGES_BEFORE_KILL = 3
_RUN_UP_SECONDS = 0.5
_QUIET_SECONDS = 1
_KERNEL_SECONDS = 15

# The driver compiles this itself, so the machine needs no compiler.
WRITE_CLOCK = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry write_clock(.param .u64 address, .param .u64 nanoseconds)
{
    .reg .u64 %word, %now, %end;
    .reg .pred %more;
    ld.param.u64 %word, [address];
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    st.volatile.global.u64 [%word], %now;
    setp.lt.u64 %more, %now, %end;
    @%more bra again;
    ret;
}
"""


def queue_short_kernels(address: int) -> None:
    storage = storage_at(address, _SIZE, torch.device("cuda", 0))
    words = torch.empty(0, dtype=torch.int64, device="cuda").set_(storage)
    for count in itertools.count(1):
        words.fill_(count)


def run_one_long_kernel(address: int) -> None:
    module = _checked(driver.cuModuleLoadData(WRITE_CLOCK))
    kernel = _checked(driver.cuModuleGetFunction(module, b"write_clock"))
    values = (address, _KERNEL_SECONDS * 10**9)
    types = (ctypes.c_uint64, ctypes.c_uint64)
    arguments = (values, types)
    grid = (1, 1, 1)
    block = (1, 1, 1)
    _checked(driver.cuLaunchKernel(kernel, *grid, *block, 0, driver.CUstream(0), arguments, 0))


_WRITERS = {"queued": queue_short_kernels, "running": run_one_long_kernel}


def write(connection: Connection, kind: str) -> None:
    torch.cuda.synchronize()  # makes torch's context the current one
    backend = _backend()
    address = _map(backend, backend.import_fd(recv_handle(connection)))
    connection.send("writing")
    _WRITERS[kind](address)
    signal.pause()


class FenceThread:
    """The supervisor's fence, on a loop of its own, so that no read of the GPU holds it up."""

    def __init__(self, writer: int, device: str) -> None:
        self.ended_at: float | None = None
        self.is_proved = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        preparing = self._prepare(writer, device)
        self._fence = asyncio.run_coroutine_threadsafe(preparing, self._loop).result()

    def begin(self) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._wait(), self._loop)

    async def _prepare(self, writer: int, device: str) -> Fence:
        fence = Fence()
        fence.add_writer(writer, device)
        await fence.note_memory(device)
        return fence

    async def _wait(self) -> None:
        self.is_proved = await self._fence.wait()
        self.ended_at = time.perf_counter()
        self._fence.close()


def measure(kind: str) -> dict[str, float]:
    require_room(_SIZE)
    backend = _backend()
    handle = backend.create(_SIZE)
    descriptor = backend.export_fd(handle)
    address = _map(backend, handle)
    word = ctypes.c_uint64()

    def read() -> int:
        backend.copy(ctypes.addressof(word), address, ctypes.sizeof(word))
        backend.synchronize()
        return word.value

    writer = Victim(write, kind)
    send_handle(writer.connection, descriptor, os.getpid())  # the pid matters on Windows alone
    writer.receive()
    _wait_for_writes(read)
    fence = FenceThread(writer.pid, backend.device)
    time.sleep(_RUN_UP_SECONDS)
    return _kill_and_watch(writer, fence, read)


def _wait_for_writes(read: Callable[[], int]) -> None:
    seen = {read()}
    deadline = time.monotonic() + _KERNEL_SECONDS / 3
    while len(seen) <= _CHANGES_BEFORE_KILL:
        if time.monotonic() > deadline:
            sys.exit("the kernels wrote nothing before the kill")
        seen.add(read())


def _kill_and_watch(
    writer: Victim, fence: FenceThread, read: Callable[[], int]
) -> dict[str, float]:
    """A read may be held up while the driver cleans up, so the last write gets two bounds."""
    last_value = read()
    last_asked_at = time.perf_counter()
    killed_at = writer.kill()
    fencing = fence.begin()
    earliest = killed_at
    latest = killed_at
    quiet_since = killed_at
    while time.perf_counter() - quiet_since < _QUIET_SECONDS:
        asked_at = time.perf_counter()
        value = read()
        if value != last_value:  # a write came after the last read began, and before this one ended
            earliest = max(last_asked_at, killed_at)
            latest = time.perf_counter()
        if value != last_value or not writer.has_exited or not fencing.done():
            quiet_since = time.perf_counter()
        last_value = value
        last_asked_at = asked_at
    fencing.result()
    assert fence.ended_at is not None
    return {
        "seconds": latest - killed_at,
        "at_least_seconds": earliest - killed_at,
        "exit_seconds": writer.exited_at() - killed_at,
        "fence_seconds": fence.ended_at - killed_at,
        "fence_had_evidence": fence.is_proved,
        "wrote_after_fence": fence.is_proved and earliest > fence.ended_at,
    }


def _backend() -> Backend:
    return open_backend(device_name(torch.device("cuda")))


def _map(backend: Backend, handle: Handle) -> int:
    address = backend.reserve(_SIZE)
    map_and_release(backend, address, _SIZE, handle, Access.READ_WRITE)
    return address


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *results = outcome
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status.name)
    return results[0] if results else None


if __name__ == "__main__":
    result = measure(sys.argv[1])
    print_result(result)
    if result["wrote_after_fence"]:
        sys.exit("a write landed after the fence had passed: turn keep-kv off on this machine")
