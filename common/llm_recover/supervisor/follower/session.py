"""One session with the leader: it dials, beats and dials again, until the lease ends."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass

from llm_recover.contract.hosts import Hosts
from llm_recover.errors import ProtocolError, RecoverError, UsageError, VersionError
from llm_recover.supervisor.follower.parts import Parts
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.connection import Connection
from llm_recover.supervisor.hosts.likeness import Likeness
from llm_recover.supervisor.hosts.trust import Certificate
from llm_recover.system import tasks
from llm_recover.system.console import printable
from llm_recover.system.waiting import Countdown, first_of, running_timeout

logger = logging.getLogger(__name__)

_DIAL_PAUSE_SECONDS = 0.25
_FIRST_DIAL_SECONDS = 10  # a resolver may take 5 to give up on its first server
# A new connection is through sooner than one whose packets TCP sends ever more rarely.
_PATIENCE_WITH_A_CONNECTION_SECONDS = 2 * messages.SILENCE_SECONDS


@dataclass(frozen=True)
class Credentials:
    hosts: Hosts
    certificate: Certificate | None
    likeness: Likeness
    run: str


class Session:
    def __init__(self, credentials: Credentials, parts: Parts) -> None:
        self._credentials = credentials
        self._address = credentials.hosts.leader_address
        self._parts = parts
        self._line = parts.line
        self._clock: Callable[[], float] = asyncio.get_running_loop().time
        self._id: str | None = None
        self._lease_seconds = 0.0
        # It runs on while this process is paused. Until we have joined it bounds the wait.
        self._lease = asyncio.timeout(None)
        self._silence: Countdown | None = None
        self._obstacle = ""

    async def run(self) -> messages.StartAnew:
        """Raises if the leader refuses this host, or does not come."""
        patience = self._parts.launcher.options.start_timeout
        self._parts.front.lose_touch(f"this host has not joined the leader at {self._address}")
        try:
            async with self._lease:
                self._lease.reschedule(self._clock() + patience)
                while (ending := await self._try_connection()) is None:
                    await asyncio.sleep(_DIAL_PAUSE_SECONDS)
                return ending
        except TimeoutError:
            if self._id is None:
                raise RecoverError(
                    f"the leader at {self._address} did not answer within {patience:g} s: "
                    f"{self._obstacle}"
                ) from None
            logger.error("the lease has ended after %g s, and so do all parts", self._lease_seconds)
            return messages.StartAnew()
        finally:
            self._fall_silent()

    async def _try_connection(self) -> messages.StartAnew | None:
        connection = None
        try:
            patience = _PATIENCE_WITH_A_CONNECTION_SECONDS if self._id else _FIRST_DIAL_SECONDS
            async with running_timeout(patience):
                connection = await self._dial()
            return await self._converse(connection)
        except VersionError as error:
            raise UsageError(f"the leader runs another llm-recover: its {error}") from error
        except (OSError, ProtocolError) as error:
            self._note_obstacle(error)
            return None
        finally:
            may_carry_farewell = connection is self._line.connection and _is_cancelled()
            if connection and not may_carry_farewell:
                connection.abort()

    async def _dial(self) -> Connection:
        hosts = self._credentials.hosts
        certificate = self._credentials.certificate
        context = certificate.as_follower if certificate else None
        streams = await asyncio.open_connection(hosts.leader_host, hosts.leader_port, ssl=context)
        return Connection(*streams)

    async def _converse(self, connection: Connection) -> messages.StartAnew:
        greeted_at = self._clock()
        match answer := await self._greet(connection):
            case messages.StartAnew():
                return answer
            case messages.Refused(reason):
                raise UsageError(printable(reason))
            case messages.Welcome():
                self._note_welcome(answer, greeted_at)
            case _:
                raise ProtocolError(f"it greeted with {type(answer).__name__}")
        self._line.attach(connection)
        ending = await first_of(self._listen(connection), self._beat(connection))
        assert isinstance(ending, messages.StartAnew)
        return ending

    async def _greet(self, connection: Connection) -> messages.Frame:
        me = self._credentials
        leaders_run = self._parts.leaders_run
        connection.send(messages.Hello(me.hosts.seat, me.run, me.likeness, leaders_run, self._id))
        answer = await connection.receive_greeting()
        if not (me.certificate or await connection.is_own_user()):
            raise ProtocolError("another user listens there")
        return answer

    def _note_welcome(self, welcome: messages.Welcome, greeted_at: float) -> None:
        if self._id is None:
            logger.info("joined the leader at %s as %s", self._address, self._parts.launcher.host)
        self._id = welcome.session
        self._lease_seconds = welcome.lease_seconds
        self._obstacle = ""
        self._parts.accept(welcome)
        self._renew_lease(greeted_at)

    async def _listen(self, connection: Connection) -> messages.StartAnew:
        while True:
            async with running_timeout(_PATIENCE_WITH_A_CONNECTION_SECONDS):
                frame = await connection.receive()
            match frame:
                case messages.BeatAnswer(sent_at, received):
                    self._line.confirm(received)
                    self._renew_lease(sent_at)
                case messages.Call() | messages.Answer():
                    self._line.take(frame)
                case messages.StartAnew():
                    logger.info("the leader has ended, and so do all parts")
                    return frame
                case _:
                    raise ProtocolError(f"it sent {type(frame).__name__}")

    async def _beat(self, connection: Connection) -> None:
        while True:
            connection.send(messages.Beat(self._clock(), self._line.received, self._parts.report()))
            await asyncio.sleep(messages.BEAT_SECONDS)

    def _renew_lease(self, asked_at: float) -> None:
        if self._lease.expired():
            return
        self._lease.reschedule(asked_at + self._lease_seconds)
        if self._silence:
            self._silence.cancel()
        self._silence = Countdown(
            messages.SILENCE_SECONDS, tasks.must_not_fail()(self._fall_silent)
        )
        self._parts.front.regain_touch()

    def _fall_silent(self) -> None:
        if self._silence:
            self._silence.cancel()
            self._silence = None
            self._parts.front.lose_touch(f"there is no word from the leader at {self._address}")

    def _note_obstacle(self, error: Exception) -> None:
        self._fall_silent()
        obstacle = printable(str(error) or "it is silent")
        if isinstance(error, ssl.SSLCertVerificationError):
            obstacle = f"it has another peer certificate ({error.verify_message})"
            if self._parts.leaders_run is None:
                raise UsageError(f"cannot join the leader at {self._address}: {obstacle}")
        if obstacle != self._obstacle:
            logger.info("waiting for the leader at %s: %s", self._address, obstacle)
        self._obstacle = obstacle


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
