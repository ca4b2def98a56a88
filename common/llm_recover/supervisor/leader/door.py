"""The leader's port. Only a trusted peer's `Hello` gets past it."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from cachetools import TTLCache

from llm_recover.contract.hosts import Hosts, is_loopback
from llm_recover.errors import ProtocolError, UsageError, VersionError
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.connection import Connection
from llm_recover.supervisor.hosts.trust import Certificate
from llm_recover.system import tasks

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 10
# So that strangers cannot fill the log.
_COMPLAINTS = 100
_COMPLAINT_SECONDS = 600

Admit = Callable[[messages.Hello, Connection], Awaitable[None]]


class Door:
    def __init__(self, hosts: Hosts, certificate: Certificate | None, admit: Admit) -> None:
        self._hosts = hosts
        self._certificate = certificate
        self._admit = admit
        self._server: asyncio.Server | None = None
        self._visits: set[asyncio.Task[None]] = set()
        self._complained_of: TTLCache[str, None] = TTLCache(_COMPLAINTS, _COMPLAINT_SECONDS)

    async def open(self) -> None:
        hosts = self._hosts
        # The name in the command may not resolve yet, or may be that of a service before this host.
        interface = hosts.leader_host if is_loopback(hosts.leader_host) else None
        try:
            self._server = await asyncio.start_server(
                self._begin_visit,
                interface,
                hosts.leader_port,
                backlog=socket.SOMAXCONN,
                ssl=self._certificate.as_leader if self._certificate else None,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS if self._certificate else None,
            )
        except OSError as error:
            raise UsageError(
                f"cannot listen for the other hosts at {hosts.leader_address}: {error}"
            ) from error

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for visit in list(self._visits):
            await tasks.cancel(visit)

    def _begin_visit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        visit = tasks.spawn(self._visit(Connection(reader, writer)))
        self._visits.add(visit)
        visit.add_done_callback(self._visits.remove)

    async def _visit(self, connection: Connection) -> None:
        try:
            await self._admit(await self._greeting(connection), connection)
        except VersionError as error:
            self._complain(connection, error)
            await connection.end_with(messages.Refused(str(error)))
        except ProtocolError as error:
            self._complain(connection, error)
        except OSError:  # a follower dials again
            pass
        finally:
            connection.abort()

    async def _greeting(self, connection: Connection) -> messages.Hello:
        if not (self._certificate or await connection.is_own_user()):
            raise ProtocolError("it is another user's, or has hung up")
        hello = await connection.receive_greeting()
        if not isinstance(hello, messages.Hello):
            raise ProtocolError("it did not begin with a greeting")
        return hello

    def _complain(self, connection: Connection, error: ProtocolError) -> None:
        address, _ = connection.theirs
        if address not in self._complained_of and len(self._complained_of) < _COMPLAINTS:
            self._complained_of[address] = None
            logger.warning("closed a connection from %s: %r", address, str(error)[:200])
