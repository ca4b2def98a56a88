"""Accepts connections, as many as there are descriptors for, and closes them for a stop."""

import asyncio
import functools
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from llm_recover.contract.plugin import Endpoint
from llm_recover.errors import UsageError
from llm_recover.gateway import connection, library_log
from llm_recover.gateway.background import Background
from llm_recover.gateway.certificates import Certificates
from llm_recover.gateway.connection import Connection, Request
from llm_recover.gateway.listener import open_socket

_MIN_RESERVED_DESCRIPTORS = 128
_ACCEPTS_AT_ONCE = 128
_FULL_PAUSE_SECONDS = 0.05
# A client that sends one request after another gets an answer that closes its connection. To close
# it under that client could lose the next request.
_DRAINING_IDLE_SECONDS = 0.5
_DRAINING_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 1


def max_connections() -> int:
    """Each needs a second descriptor for the engine, and a recovery must find some to spare."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = max(_MIN_RESERVED_DESCRIPTORS, limit // 4)
    return max((limit - reserved) // 2, 1)


class Port:
    """Beyond `max_connections`, clients wait in the kernel's queue."""

    def __init__(
        self,
        endpoint: Endpoint,
        idle_seconds: float,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
    ) -> None:
        self._endpoint = endpoint
        self._idle_seconds = idle_seconds
        self._loop = asyncio.get_running_loop()
        make_request = functools.partial(Request, loop=self._loop)
        self._server = web.Server(handle, request_factory=make_request, handler_cancellation=True)
        self._listener: socket.socket | None = None
        self._certificates: Certificates | None = None
        self._connections: set[Connection] = set()
        self._background = Background()

    def open(self) -> None:
        library_log.keep_requests_out()
        connection.pass_any_bytes_in_headers()
        if tls := self._endpoint.tls:
            self._certificates = Certificates(tls)
            if tls.is_renewed:
                self._background.start(self._certificates.keep_renewing())
        self._listener = open_socket(self._endpoint)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._listen()

    async def renew_certificate(self) -> None:
        """If its files have changed. Raises if they do not load."""
        if self._certificates:
            try:
                await asyncio.to_thread(self._certificates.renew)
            except OSError as error:
                raise UsageError(f"cannot read the certificate's files: {error}") from error

    def close_idle_connections(self) -> None:
        for client in self._connections:
            client.close_if_idle_for(self._idle_seconds)

    async def drain(self) -> None:
        """Refuse new connections, which balancers take elsewhere, and wait for the open ones."""
        self._accept()  # closing the listener would reset those in its queue
        self._stop_listening()
        while self._connections:
            for client in self._connections:
                client.is_last_request = True
                client.close_if_idle_for(_DRAINING_IDLE_SECONDS)
            await asyncio.sleep(_DRAINING_POLL_SECONDS)

    async def close(self) -> None:
        self._stop_listening()
        self._background.cancel()
        self._server.pre_shutdown()
        await self._server.shutdown(_SHUTDOWN_SECONDS)

    def _listen(self) -> None:
        if self._listener:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _stop_listening(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None
            if self._endpoint.unix_path:
                Path(self._endpoint.unix_path).unlink(missing_ok=True)

    def _accept(self) -> None:
        if self._listener is None:
            return
        room = max_connections() - len(self._connections)
        try:
            for _ in range(min(room, _ACCEPTS_AT_ONCE)):
                self._take(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # the descriptors have gone elsewhere
            room = 0
        if room <= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_FULL_PAUSE_SECONDS, self._listen)

    def _take(self, sock: socket.socket) -> None:
        client = Connection(self._server, self._connections.discard)
        self._connections.add(client)
        self._background.start(self._connect(sock, client))

    async def _connect(self, sock: socket.socket, client: Connection) -> None:
        context = self._certificates.context if self._certificates else None
        with suppress(OSError):  # the client has gone, or speaks no TLS
            await self._loop.connect_accepted_socket(lambda: client, sock, ssl=context)
            return
        sock.close()
        self._connections.discard(client)
