"""The replica's side of GMS: its own server if it needs one, and its hold on the weights."""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from llm_recover.contract.plans import WeightsPlan
from llm_recover.contract.status import GmsStatus
from llm_recover.errors import GmsError, RecoverError
from llm_recover.gms import client
from llm_recover.gms.protocol import Want
from llm_recover.system.processes import Child
from llm_recover.system.wire import close_all

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_SECONDS = 0.5
_START_TIMEOUT_SECONDS = 60
# Another replica may be handing the same set to a new server.
_HANDOVER_WAIT_SECONDS = 60


class _Hold:
    """A read lease, so that a set is not evicted, and its descriptors, so that it outlives GMS."""

    def __init__(self, plan: WeightsPlan) -> None:
        self.plan = plan
        self.path = Path(plan.gms_socket)
        self._descriptors: dict[int, int] = {}
        self._keep(client.Lease(self.path, plan.key, Want.READ, 0))

    def hand_to_new_server(self) -> None:
        old = self.lease
        plan = self.plan
        lease = client.Lease(self.path, plan.key, Want.EITHER, _HANDOVER_WAIT_SECONDS, plan.label)
        try:
            if lease.writable:
                for allocation, memory in self._descriptors.items():
                    _, duplicate = lease.allocate(old.sizes[allocation], allocation, memory)
                    os.close(duplicate)
                lease.commit(old.manifest)
        except BaseException:
            lease.close()
            raise
        self._keep(lease)
        old.close()

    def close(self) -> None:
        self.lease.close()
        close_all(list(self._descriptors.values()))

    def _keep(self, lease: client.Lease) -> None:
        descriptors = {}
        try:
            with closing(lease.descriptors()) as exported:
                for allocation, descriptor in exported:
                    descriptors[allocation] = os.dup(descriptor)
        except BaseException:
            lease.close()
            close_all(list(descriptors.values()))
            raise
        close_all(list(self._descriptors.values()))
        self.lease = lease
        self._descriptors = descriptors


class Gms:
    """Its operations take effect one at a time, in the order of their calls."""

    def __init__(self, external: Sequence[Path], own_socket: Path, hang_timeout: float) -> None:
        self.sockets = list(external) or [own_socket]
        self.alert: str | None = None
        self._is_own = not external
        self._server: Child | None = None
        self._hang_timeout = hang_timeout
        self._pid: int | None = None
        self._holds: list[_Hold] = []
        self._turn = asyncio.Lock()

    @property
    def layouts(self) -> list[str]:
        return [hold.lease.layout for hold in self._holds]

    def status(self) -> GmsStatus:
        is_dead = self.alert or (self._server and self._server.status is not None)
        committed = sum(sum(hold.lease.sizes.values()) for hold in self._holds)
        return GmsStatus(None if is_dead else self._pid, committed)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)
            with suppress(RecoverError):  # it is in the alert
                await self.ensure_running()

    async def ensure_running(self) -> None:
        """After the death of a server, its successor has the same pages when this returns."""
        async with self._turn:
            try:
                await self._reach_servers()
                if lost := [hold for hold in self._holds if hold.lease.is_lost]:
                    for hold in reversed(lost):  # rank 0 commits last
                        await asyncio.to_thread(hold.hand_to_new_server)
                    logger.warning("GMS was lost; its successor has taken over the same pages")
            except RecoverError as error:
                if self._holds and not self.alert:
                    logger.error("no new engine can attach to the weights: %s", error)
                self.alert = str(error)
                raise
            self.alert = None

    async def has(self, plans: Sequence[WeightsPlan]) -> bool:
        for plan in plans:
            sets = await asyncio.to_thread(client.list_sets, Path(plan.gms_socket))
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
                    await asyncio.to_thread(lambda p: self._holds.append(_Hold(p)), plan)
            finally:
                for hold in old:
                    hold.close()

    async def discard(self, corrupt_devices: Sequence[str] = ()) -> None:
        """Make room for a fresh load. Sets that other replicas read stay, unless corrupt."""
        async with self._turn:
            holds = self._holds
            self._holds = []
            await asyncio.to_thread(self._discard, holds, corrupt_devices)

    async def stop(self) -> None:
        async with self._turn:
            while self._holds:
                self._holds.pop().close()
            if self._server:  # it has nothing to save
                await self._server.close()

    async def _reach_servers(self) -> None:
        if self._server and self._server.status is None:
            with suppress(GmsError):
                await self._ask_for_pids()
                return
            logger.error("GMS does not answer; replacing it")
        if self._is_own:
            await self._start_server()
        await self._ask_for_pids()

    async def _start_server(self) -> None:
        if self._server:
            await self._server.close()
        command = [sys.executable, "-P", "-m", "gms_server", "--supervised"]
        self._server = Child([*command, "--socket", str(self.sockets[0])], stderr=2)
        if not await self._server.prints("ready", _START_TIMEOUT_SECONDS):
            raise GmsError("gms-server did not start; its output is above")

    async def _ask_for_pids(self) -> None:
        pids = [
            await asyncio.to_thread(client.server_pid, path, self._hang_timeout)
            for path in self.sockets
        ]
        self._pid = pids[0] or None  # 0 if it runs in another PID namespace

    def _discard(self, holds: list[_Hold], corrupt_devices: Sequence[str]) -> None:
        # A server that cannot be reached has lost its sets anyway.
        for hold in holds:
            with suppress(GmsError), closing(hold):
                if corrupt_devices:
                    hold.lease.condemn()
            with suppress(GmsError):
                client.evict(hold.path, hold.plan.key.fingerprint)
        for path in self.sockets:
            for device in corrupt_devices:
                with suppress(GmsError):
                    client.evict(path, device=device)
