"""A follower's life: one leader after another, and with each, one session after another."""

import asyncio
import dataclasses
import functools
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

from llm_recover.errors import RecoverError
from llm_recover.gateway.server import Gateway
from llm_recover.supervisor.control_socket import serve_connection
from llm_recover.supervisor.follower.desk import FollowersDesk
from llm_recover.supervisor.follower.parts import Parts
from llm_recover.supervisor.follower.session import Credentials, Session
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.likeness import likeness_of
from llm_recover.supervisor.hosts.line import LineClosedError
from llm_recover.supervisor.hosts.trust import Certificate
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.metrics import GatewayMetrics
from llm_recover.supervisor.orphans import reap_strays
from llm_recover.supervisor.replica import EXIT_GPU_NEEDS_RESET
from llm_recover.supervisor.stop_signals import StopSignals
from llm_recover.supervisor.upkeep import Upkeep
from llm_recover.system import tasks
from llm_recover.system.listener import Listener
from llm_recover.system.waiting import first_of

logger = logging.getLogger(__name__)


class Follower:
    def __init__(self, launcher: Launcher, certificate: Certificate | None, upkeep: Upkeep) -> None:
        hosts = launcher.service.hosts
        assert hosts is not None
        likeness = likeness_of(launcher.plugin, launcher.service)
        self._credentials = Credentials(hosts, certificate, likeness, secrets.token_hex(16))
        self._launcher = launcher
        self._upkeep = upkeep
        self._has_port = hosts.seat.has_port
        self._gateway = Gateway(launcher.service, launcher.options)
        self._gateway.own_metrics = GatewayMetrics(self._gateway).render
        self._is_told_to_stop = asyncio.Event()
        self._signals = StopSignals(self._is_told_to_stop)
        self._has_failed = asyncio.Event()
        self._error: RecoverError | None = None
        self._exit_status: int | None = None  # once it is to end
        self._desk = self._new_desk()

    async def run(self) -> int:
        """Returns the exit status."""
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(tasks.on_fatal_error(self._fail))
            if self._has_port:
                await self._gateway.start()
                cleanup.push_async_callback(self._gateway.close)
            await self._upkeep.mend()
            control_socket = self._launcher.run_dir.control_socket
            listener = Listener(control_socket, lambda sock: serve_connection(self._desk, sock))
            cleanup.push_async_callback(listener.close)
            cleanup.callback(self._upkeep.uncover)
            reap = functools.partial(reap_strays, self._leaders_of_parts)
            cleanup.push_async_callback(tasks.cancel, tasks.keep_running("reaping orphans", reap))
            while self._exit_status is None:
                self._upkeep.cover(listener, self._desk.host.engines.values())
                async with self._term() as parts:
                    await self._follow_one_leader(parts)
        if self._error:
            raise self._error
        return self._exit_status

    def _new_desk(self) -> FollowersDesk:
        """A new leader may have new files, so all but the configuration are pinned anew."""
        launcher = dataclasses.replace(self._launcher, inputs=self._launcher.inputs.anew())
        return FollowersDesk(Parts(launcher, self._gateway, self._fail), self._fail)

    @asynccontextmanager
    async def _term(self) -> AsyncIterator[Parts]:
        """The time under one leader. After it, this host is as if it had been restarted."""
        parts = self._desk.host
        with closing(parts.launcher.inputs), closing(self._desk.copies):
            await parts.integrity.watch.start()
            try:
                yield parts
            finally:
                await parts.close()
                parts.integrity.watch.close()
        if self._exit_status is None:
            self._desk = self._new_desk()
            await self._launcher.gms.let_go()

    async def _follow_one_leader(self, parts: Parts) -> None:
        while self._exit_status is None:
            ending = await self._one_session(parts)
            if ending and ending.gpu_needs_reset:
                logger.error("a GPU of this replica needs a reset, so the replica must move")
                self._exit_status = EXIT_GPU_NEEDS_RESET
            if ending and ending.is_new_leader:
                logger.warning("the leader has begun anew, and so does this host")
                return

    async def _one_session(self, parts: Parts) -> messages.StartAnew | None:
        """It has killed all parts when it returns. Without an ending, the follower is to end."""
        line = parts.line
        ending = None
        try:
            session = Session(self._credentials, parts)
            ending = await first_of(session.run(), self._has_failed.wait(), self._until_stopped())
        except RecoverError as error:
            self._fail(error)
        if self._is_told_to_stop.is_set() or self._has_failed.is_set():
            self._exit_status = 1 if self._has_failed.is_set() else 0
        parts.kill_all()
        if line.connection and self._exit_status is not None:
            await line.connection.end_with(messages.Farewell(str(self._error or "it was stopped")))
        elif line.connection:
            line.connection.abort()
        await parts.end_session()
        return ending if isinstance(ending, messages.StartAnew) else None

    async def _until_stopped(self) -> None:
        """The other hosts' requests need our part as much as our own do."""
        await self._is_told_to_stop.wait()
        if self._desk.host.front.out_of_touch:
            return
        timeout = self._launcher.options.drain_timeout
        logger.info("stopping: requests have %g s to finish; a second signal ends them", timeout)
        await first_of(self._until_unneeded(timeout), self._signals.hurry.wait(), timeout=timeout)

    async def _until_unneeded(self, timeout: float) -> None:
        theirs = self._desk.host.line.ask(messages.Leave())
        if self._has_port:
            await self._gateway.drain(timeout)
        with suppress(LineClosedError):
            await theirs

    def _leaders_of_parts(self) -> list[int]:
        return self._launcher.leaders(self._desk.host.engines.values())

    def _fail(self, error: RecoverError | None = None) -> None:
        self._error = self._error or error or RecoverError("the supervisor failed")
        self._has_failed.set()
