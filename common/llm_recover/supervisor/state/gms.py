"""The replica's side of GMS: its own server if it needs one, and its holds on sets there."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from llm_recover.contract.plans import WeightsPlan
from llm_recover.contract.status import GmsStatus
from llm_recover.errors import GmsError, RecoverError
from llm_recover.gms import client
from llm_recover.gms.protocol import SetKey
from llm_recover.options import Options
from llm_recover.supervisor.state.hold import Hold
from llm_recover.supervisor.state.kv_hold import KvHold
from llm_recover.system import outlet, scarcity
from llm_recover.system.processes import Child
from llm_recover.system.relay import OutputRelay
from llm_recover.system.waiting import ends_within, first_of

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_SECONDS = 0.5
_SOCKET_LOOK_SECONDS = 0.05
_START_TIMEOUT_SECONDS = 60


class Gms:
    """Its operations take effect one at a time, in the order of their calls."""

    def __init__(self, options: Options, own_socket: Path) -> None:
        self.sockets = list(options.gms_socket) or [own_socket]
        self.alert: str | None = None
        self._is_own = not options.gms_socket
        self._server: Child | None = None
        self._replaced_servers = 0
        self._hang_timeout = options.hang_timeout
        self._hold_timeout = options.hold_timeout
        # A shared server that we have known may be restarting. One that we have not is a mistake.
        self._may_return = False
        self._pid: int | None = None
        self._holds: list[Hold] = []
        self._kv_holds: list[KvHold] = []
        self._turn = asyncio.Lock()

    @property
    def layouts(self) -> list[str]:
        return [hold.lease.layout for hold in self._holds]

    @property
    def deaths(self) -> int:
        """Of the replica's own servers."""
        has_died = self._server is not None and self._server.status is not None
        return self._replaced_servers + has_died

    @property
    def _all_holds(self) -> list[Hold | KvHold]:
        return [*self._holds, *self._kv_holds]

    def status(self) -> GmsStatus:
        is_dead = self.alert or (self._server and self._server.status is not None)
        # Data-parallel ranks on one device share a set.
        sizes = {hold.plan.key: sum(hold.lease.sizes.values()) for hold in self._holds}
        return GmsStatus(None if is_dead else self._pid, sum(sizes.values()))

    async def watch(self) -> None:
        """The replica's own server so starts while the supervisor is still getting ready."""
        if not self._is_own:
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)
        while True:
            with suppress(RecoverError):  # it is in the alert
                await self._check()
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)

    async def ensure_running(self) -> None:
        """After the death of a server, its successor has the same pages when this returns.

        It waits for a shared one's successor for as long as requests would, but only once.
        """
        if self._may_return:
            if await ends_within(self._hold_timeout, self._until_running()):
                return
            self._may_return = False
        await self._check()

    async def has(self, plans: Sequence[WeightsPlan]) -> bool:
        for plan in plans:
            sets = await scarcity.retry_in_thread(client.list_sets, Path(plan.gms_socket))
            if not any(held.key == plan.key and held.state == "committed" for held in sets):
                return False
        return True

    async def hold(self, plans: Sequence[WeightsPlan]) -> None:
        """Instead of whatever was held before."""
        async with self._turn:
            old = self._holds
            self._holds = []
            try:
                for plan in plans:
                    # Appended by the thread, so that a cancellation loses no lease.
                    await scarcity.retry_in_thread(lambda p: self._holds.append(Hold(p)), plan)
            finally:
                for hold in old:
                    hold.close()

    async def discard(self, corrupt_devices: Sequence[str] = ()) -> None:
        """Make room for a fresh load. Sets that other replicas read stay, unless corrupt."""
        async with self._turn:
            holds = self._holds
            self._holds = []
            await asyncio.to_thread(_release, holds, bool(corrupt_devices))
            for hold in holds:
                await _evict(hold.path, fingerprint=hold.plan.key.fingerprint)
            for path in self.sockets:
                for device in corrupt_devices:
                    await _evict(path, device=device)

    async def evict_unused(self, keys: Iterable[SetKey]) -> None:
        """Those of these sets that nobody leases, which leaves ours."""
        for key in set(keys):
            for path in self.sockets:
                await _evict(path, key.fingerprint, key.device)

    async def let_go(self) -> None:
        """Of the weights, as the end of this supervisor would: a shared server keeps them."""
        await (self.discard() if self._is_own else self.hold([]))

    async def allocate_kv(self, device: str, sizes: Sequence[int], label: str) -> KvHold:
        """Out of turn: a promotion must not wait for a server to be replaced."""
        hold = await scarcity.retry_in_thread(KvHold, self.sockets, device, sizes, label)
        self._kv_holds.append(hold)
        return hold

    async def free_kv(self, holds: Sequence[KvHold]) -> None:
        async with self._turn:
            for hold in holds:
                hold.close()
            self._kv_holds = [hold for hold in self._kv_holds if hold not in holds]

    async def stop(self) -> None:
        async with self._turn:
            for hold in self._all_holds:
                hold.close()
            self._holds = []
            self._kv_holds = []
            if self._server:  # it has nothing to save
                await self._server.close()

    async def _until_running(self) -> None:
        while True:
            with suppress(GmsError):
                return await self._check()
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)

    async def _check(self) -> None:
        async with self._turn:
            try:
                await self._reach_servers()
                if lost := [hold for hold in self._all_holds if hold.lease.is_lost]:
                    for hold in reversed(lost):  # rank 0 commits last
                        await scarcity.retry_in_thread(hold.hand_to_new_server)
                    logger.warning("GMS was lost; its successor has taken over the same pages")
            except RecoverError as error:
                if self._holds and not self.alert:
                    logger.error("no new engine can attach to the weights: %s", error)
                self.alert = str(error)
                raise
            self.alert = None
            self._may_return = not self._is_own

    async def _reach_servers(self) -> None:
        if self._server and self._server.status is None:
            with suppress(GmsError):
                await self._ask_own_server(self._server)
                return
            logger.error("GMS does not answer; replacing it")
        if self._is_own:
            await self._start_server()
        await self._ask_for_pids()

    async def _start_server(self) -> None:
        if self._server:
            await self._server.close()
        command = [sys.executable, "-P", "-m", "gms_server", "--supervised"]
        command += ["--socket", str(self.sockets[0])]
        errors, their_errors = await scarcity.retry_call(os.pipe)
        relay = OutputRelay(errors, outlet.of(outlet.STDERR))
        relay.start()
        try:
            server = await scarcity.retry_call(Child, command, stderr=their_errors)
        finally:
            os.close(their_errors)
        self._replaced_servers = self.deaths
        self._server = server
        if not await self._server.prints("ready", _START_TIMEOUT_SECONDS):
            await asyncio.to_thread(relay.join, 1)
            raise GmsError("gms-server did not start; its output is above")

    async def _ask_own_server(self, server: Child) -> None:
        """If its socket has been removed, it makes a new one soon after we mend the folder."""
        try:
            await self._ask_for_pids()
        except GmsError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            await first_of(
                _until_exists(self.sockets[0]), server.wait(), timeout=self._hang_timeout
            )
            await self._ask_for_pids()

    async def _ask_for_pids(self) -> None:
        pids = [
            await scarcity.retry_in_thread(client.server_pid, path, self._hang_timeout)
            for path in self.sockets
        ]
        self._pid = pids[0] or None  # 0 if it runs in another PID namespace


async def _until_exists(path: Path) -> None:
    while not path.exists():
        await asyncio.sleep(_SOCKET_LOOK_SECONDS)


def _release(holds: list[Hold], are_corrupt: bool) -> None:
    for hold in holds:
        with suppress(GmsError), closing(hold):
            if are_corrupt:
                hold.lease.condemn()


async def _evict(path: Path, fingerprint: str = "", device: str | None = None) -> None:
    with suppress(GmsError):  # a server that cannot be reached has lost its sets anyway
        await scarcity.retry_in_thread(client.evict, path, fingerprint, device)
