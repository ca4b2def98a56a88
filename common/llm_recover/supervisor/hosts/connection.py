"""One TCP connection between two hosts."""

import asyncio
from contextlib import suppress

from llm_recover.supervisor.hosts.messages import CODEC, Frame
from llm_recover.system import loopback
from llm_recover.system.units import MIB
from llm_recover.system.waiting import ends_within, running_timeout

_GREETING_BYTES = MIB
_GREETING_SECONDS = 10
_LAST_WORDS_SECONDS = 1


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.theirs: tuple[str, int] = (writer.get_extra_info("peername") or ("", 0))[:2]
        self._ours: tuple[str, int] = (writer.get_extra_info("sockname") or ("", 0))[:2]

    async def is_own_user(self) -> bool:
        return await asyncio.to_thread(loopback.is_own_user, self.theirs, self._ours)

    def send(self, frame: Frame) -> None:
        """It never waits, and never fails: the reader notices a broken connection."""
        if not self._writer.is_closing():
            with suppress(OSError, RuntimeError):  # the latter is uvloop's, for one that is closed
                self._writer.write(CODEC.encode(frame))

    async def receive(self) -> Frame:
        return await CODEC.read(self._reader)

    async def receive_greeting(self) -> Frame:
        async with running_timeout(_GREETING_SECONDS):
            return await CODEC.read(self._reader, _GREETING_BYTES)

    async def end_with(self, frame: Frame) -> None:
        """For the one that reads. To close over unread bytes would take the frame back."""
        self.send(frame)
        with suppress(OSError):
            await ends_within(_LAST_WORDS_SECONDS, self._until_peer_hangs_up())
        self.abort()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def _until_peer_hangs_up(self) -> None:
        while await self._reader.read(MIB):
            pass
