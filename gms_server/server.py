"""The socket server."""

import asyncio
import logging
import signal
from pathlib import Path

from gms_server.session import Session
from gms_server.store import SetStore
from llm_recover.system import scarcity, tasks, unix
from llm_recover.system.listener import Listener

logger = logging.getLogger(__name__)

_MEND_INTERVAL_SECONDS = 0.25


async def serve(path: Path, device: str | None, supervised: bool) -> None:
    """Serve until SIGTERM or SIGINT. A supervised server prints when it is ready."""
    unix.raise_descriptor_limit()
    store = SetStore(device)
    listener = Listener(path, lambda sock: Session(store, sock).run())
    mending = tasks.keep_running("watching the socket", lambda: _keep_mending(listener))
    try:
        stop = asyncio.Event()
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, stop.set)
        if supervised:
            print("ready", flush=True)
        else:
            logger.info("listening on %s", path)
        await stop.wait()
    finally:
        await tasks.cancel(mending)
        path.unlink(missing_ok=True)
        await listener.close()


async def _keep_mending(listener: Listener) -> None:
    while True:
        await asyncio.sleep(_MEND_INTERVAL_SECONDS)
        await scarcity.retry_call(listener.mend)
