"""Follows the memory in use on each GPU. Any NVML call can block, so a daemon thread makes them."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llm_recover.errors import DeviceError
from llm_recover.system import device_usage

_INTERVAL_SECONDS = 1
_HURRIED_INTERVAL_SECONDS = 0.002


class GpuMemory:
    """It begins with the first call of `read`."""

    def __init__(self) -> None:
        self.used: dict[str, int] = {}  # the latest that is known of each device
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._keep_reading, name="gpu-memory", daemon=True)
        self._is_wanted = threading.Event()
        self._has_read = asyncio.Event()
        self._interval: float = _INTERVAL_SECONDS
        self._is_closed = False

    async def read(self) -> dict[str, int]:
        """A reading that begins after this call."""
        if self._thread.ident is None:
            self._thread.start()
        for _ in range(2):  # the first may have been under way
            self._is_wanted.set()
            await self.next_reading()
        return self.used

    async def next_reading(self) -> dict[str, int]:
        await self._has_read.wait()
        return self.used

    @contextmanager
    def hurrying(self) -> Iterator[None]:
        self._interval = _HURRIED_INTERVAL_SECONDS
        self._is_wanted.set()
        try:
            yield
        finally:
            self._interval = _INTERVAL_SECONDS

    def close(self) -> None:
        self._is_closed = True
        self._is_wanted.set()

    def _keep_reading(self) -> None:
        while not self._is_closed:
            self._is_wanted.clear()
            used = {}
            with suppress(DeviceError):  # a device without a reading gives no evidence
                used = device_usage.used_by_device()
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._note, used)
            self._is_wanted.wait(self._interval)

    def _note(self, used: dict[str, int]) -> None:
        self.used = self.used | used
        self._has_read.set()
        self._has_read.clear()
