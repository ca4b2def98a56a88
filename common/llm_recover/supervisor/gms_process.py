"""The GMS that a replica starts for itself."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from llm_recover.errors import GmsError
from llm_recover.processes import wait_for_exit

_START_TIMEOUT_SECONDS = 60


class GmsProcess:
    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._server: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._server is not None and self._server.poll() is None

    async def restart(self) -> None:
        await self.stop()
        command = [sys.executable, "-P", "-m", "gms_server", "--supervised"]
        self._server = server = subprocess.Popen(
            [*command, "--socket", str(self._socket)],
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

    async def stop(self) -> None:
        """It has nothing to save, and the socket goes with the replica's directory."""
        server, self._server = self._server, None
        if server is None:
            return
        with server:  # closes its pipes and reaps it
            if server.poll() is None:
                server.kill()
                await wait_for_exit(server.pid)
