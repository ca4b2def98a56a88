"""A relay on loopback that delays all bytes in both directions, as a long wire would."""

import asyncio
import threading
from contextlib import suppress

from harness.servers import free_port


class SlowRelay:
    def __init__(self, target_port, delay):
        self.port = free_port()
        self._target_port = target_port
        self._delay = delay
        self._is_up = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        self._is_up.wait(10)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._is_done.set)
        self._thread.join()

    async def _serve(self):
        self._loop = asyncio.get_running_loop()
        self._is_done = asyncio.Event()
        async with await asyncio.start_server(self._relay, "127.0.0.1", self.port):
            self._is_up.set()
            await self._is_done.wait()

    async def _relay(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            await asyncio.gather(self._pass(reader, far_writer), self._pass(far_reader, writer))
        writer.close()

    async def _pass(self, reader, writer):
        try:
            while data := await reader.read(1 << 16):
                self._loop.call_later(self._delay, writer.write, data)
        finally:
            self._loop.call_later(self._delay, writer.close)
