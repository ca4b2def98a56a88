"""Finds out when nothing of some killed processes can write to shared memory any more.

On the host that is when each of their threads has begun to exit, long before the kernel has torn
down their memory. On a GPU their kernels may outlast even that. But the driver cannot take back a
context's memory while its kernels run, so the evidence there is the exit, and then a fall in the
memory in use. NVML's list of processes cannot serve: in a container it may have the host's pids.
"""

import asyncio
import logging

from llm_recover.memory.host import HOST
from llm_recover.supervisor.kv.gpu_memory import GpuMemory
from llm_recover.system import scarcity
from llm_recover.system.processes import has_halted, wait_for_exit
from llm_recover.system.units import MIB
from llm_recover.system.waiting import ends_within

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
_SMALLEST_CONTEXT_BYTES = 32 * MIB
_LOOK_SECONDS = 0.001  # the kernel has no event for a thread that begins to exit
_FIRST_READING_SECONDS = 1


class Fence:
    def __init__(self) -> None:
        self._writers: set[tuple[int, str]] = set()  # pids, with the device that each writes to
        self._memory = GpuMemory()

    def add_writer(self, pid: int, device: str) -> None:
        self._writers.add((pid, device))

    async def note_memory(self, device: str) -> None:
        """Call it while the device's writer is alive, and has its pages."""
        if device != HOST:
            await ends_within(_FIRST_READING_SECONDS, self._memory.read())

    async def wait(self) -> bool:
        """For the writers so far, which have just been killed. Returns whether it is proved."""
        writers = self._writers
        self._writers = set()
        gpus = {device for _, device in writers} - {HOST}
        if unknown := gpus - self._memory.used.keys():
            logger.warning("NVML does not tell the memory in use on %s", min(unknown))
            return False
        return await ends_within(TIMEOUT_SECONDS, self._until_proved(writers, gpus))

    def close(self) -> None:
        self._memory.close()

    async def _until_proved(self, writers: set[tuple[int, str]], gpus: set[str]) -> None:
        if gpus:
            await self._until_memory_is_back(gpus)
        for pid, device in writers:
            if device != HOST and scarcity.has_spare():  # a failover must not wait for descriptors
                await wait_for_exit(pid)
            while not has_halted(pid):
                await asyncio.sleep(_LOOK_SECONDS)

    async def _until_memory_is_back(self, gpus: set[str]) -> None:
        """From its peak, since an engine that is starting may take memory meanwhile."""
        peaks = {gpu: self._memory.used[gpu] for gpu in gpus}
        with self._memory.hurrying():
            while peaks:
                used = await self._memory.next_reading()
                peaks = {
                    gpu: max(peak, used[gpu])
                    for gpu, peak in peaks.items()
                    if peak - used[gpu] < _SMALLEST_CONTEXT_BYTES
                }
