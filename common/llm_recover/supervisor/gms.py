"""The replica's side of GMS: its own server if it needs one, and leases on its weights."""

import asyncio
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llm_recover.engine.control import GmsStatus, WeightsPlan
from llm_recover.errors import GmsError
from llm_recover.gms import client
from llm_recover.gms.protocol import Want
from llm_recover.supervisor.process_tree import wait_for_exit

_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 10


class Gms:
    """Holds a read lease on the weights, so that they are not evicted while no engine lives."""

    def __init__(self, external: Sequence[Path], own_socket: Path) -> None:
        self.sockets = list(external) or [own_socket]
        self._is_own = not external
        self._server: subprocess.Popen[bytes] | None = None
        self._pid: int | None = None
        self._leases: list[tuple[Path, client.Lease]] = []

    def status(self) -> GmsStatus:
        if self._server and self._server.poll() is not None:
            return GmsStatus(None, 0)
        return GmsStatus(self._pid, sum(sum(lease.sizes.values()) for _, lease in self._leases))

    async def ensure_running(self) -> None:
        if self._is_own and (self._server is None or self._server.poll() is not None):
            await self.stop()
            await self._start_server()
        pids = [await asyncio.to_thread(client.server_pid, path) for path in self.sockets]
        self._pid = pids[0] or None  # 0 if it runs in another PID namespace

    async def hold(self, plans: Sequence[WeightsPlan]) -> None:
        for plan in plans:
            path = Path(plan.gms_socket)
            lease = await asyncio.to_thread(client.Lease, path, plan.key, Want.READ, 0)
            self._leases.append((path, lease))

    async def require(self, plans: Sequence[WeightsPlan]) -> None:
        """Saves starting an engine only to learn that it has nothing to attach to."""
        for plan in plans:
            sets = await asyncio.to_thread(client.list_sets, Path(plan.gms_socket))
            if not any(held.key == plan.key and held.state == "committed" for held in sets):
                raise GmsError("GMS no longer holds the weights")

    async def discard_weights(self) -> None:
        """Make room for a fresh load. Sets that other replicas read stay."""
        leases = self._release()
        for path, lease in leases:
            await asyncio.to_thread(client.evict, path, lease.key.fingerprint)

    async def stop(self) -> None:
        self._release()
        server, self._server = self._server, None
        if server is None:
            return
        with server:  # closes its pipes and reaps it
            if server.poll() is None:
                server.terminate()
                with suppress(TimeoutError):
                    await asyncio.wait_for(wait_for_exit(server.pid), _STOP_TIMEOUT_SECONDS)
                server.kill()

    def _release(self) -> list[tuple[Path, client.Lease]]:
        leases, self._leases = self._leases, []
        for _, lease in leases:
            lease.close()
        return leases

    async def _start_server(self) -> None:
        command = [sys.executable, "-P", "-m", "gms_server", "--supervised"]
        self._server = server = subprocess.Popen(
            [*command, "--socket", str(self.sockets[0])],
            stdin=subprocess.PIPE,  # it exits when this closes, however we end
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for us alone; we drain first
        )
        assert server.stdout is not None
        with suppress(TimeoutError):
            ready = asyncio.to_thread(server.stdout.readline)
            if await asyncio.wait_for(ready, _START_TIMEOUT_SECONDS):
                return
        raise GmsError("gms-server did not start; its output is above")
