"""Puts back what a cleaner of temporary files has removed of a running replica's."""

import asyncio
import logging
from collections.abc import Collection

from llm_recover.errors import RecoverError
from llm_recover.inputs import copies
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.run_dir import RunDir
from llm_recover.system import scarcity
from llm_recover.system.listener import Listener

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.5


class Upkeep:
    """GMS mends its own socket, once the folder is there."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._listener: Listener | None = None
        self._engines: Collection[EngineHandle] = ()
        self._turn = asyncio.Lock()

    def cover(self, listener: Listener, engines: Collection[EngineHandle]) -> None:
        """`engines` is a view that follows the replica's."""
        self._listener = listener
        self._engines = engines

    def uncover(self) -> None:
        """Before the listener is closed."""
        self._listener = None

    async def watch(self) -> None:
        logged = ""
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            try:
                await self.mend()
            except (RecoverError, OSError) as error:
                if str(error) != logged:
                    logger.error("cannot put the replica's files back: %s", error)
                logged = str(error)
            else:
                logged = ""

    async def mend(self) -> None:
        async with self._turn:
            await scarcity.retry_in_thread(self._mend_files, list(self._engines))
            if self._listener:
                await scarcity.retry_call(self._listener.mend)

    def _mend_files(self, engines: list[EngineHandle]) -> None:
        self._run_dir.mend()
        for engine in engines:
            if engine.scratch:
                engine.scratch.mend()
        copies.mend_all()
