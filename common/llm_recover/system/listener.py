"""Accepts connections on a private Unix socket, whatever happens to its file or to one of them."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from llm_recover.system import tasks, unix

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1


class Listener:
    """Runs `serve` for every connection until `close`, which ends them all."""

    def __init__(
        self, path: Path, serve: Callable[[socket.socket], Coroutine[Any, Any, None]]
    ) -> None:
        self._path = path
        self._serve = serve
        self._connections: set[asyncio.Task[None]] = set()
        self._accepting = self._listen()

    def mend(self) -> None:
        """Listen anew if the file was removed and its folder is there. Connections stay."""
        if os.path.lexists(self._path) or not self._path.parent.is_dir():
            return
        unreachable = self._accepting
        self._accepting = self._listen()
        unreachable.cancel()
        logger.warning("%s was removed, and has been made again", self._path)

    async def close(self) -> None:
        await tasks.cancel(self._accepting)
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _listen(self) -> asyncio.Task[None]:
        listening = unix.listen_privately(self._path)
        accepting = tasks.spawn(self._accept(listening))
        accepting.add_done_callback(lambda _: listening.close())
        return accepting

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:  # out of descriptors; keep serving the connections that exist
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            connection = tasks.spawn(self._serve(sock), self._log_failure)
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)

    def _log_failure(self, error: BaseException) -> None:
        logger.error("serving a connection to %s failed", self._path, exc_info=error)
