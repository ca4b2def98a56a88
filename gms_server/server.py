"""The socket server."""

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path

from gms_server.session import Session
from gms_server.store import SetStore
from llm_recover.system import unix
from llm_recover.system.wire import accept_forever

logger = logging.getLogger(__name__)


async def serve(path: Path, device: str | None, supervised: bool) -> None:
    """Serve until SIGTERM or SIGINT. A supervised server prints when it is ready."""
    unix.raise_descriptor_limit()
    store = SetStore(device)
    listener = unix.listen_privately(path)
    try:
        accepting = asyncio.ensure_future(
            accept_forever(listener, lambda sock: Session(store, sock).run())
        )
        loop = asyncio.get_running_loop()
        for signum in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signum, accepting.cancel)
        if supervised:
            print("ready", flush=True)
        else:
            logger.info("listening on %s", path)
        with suppress(asyncio.CancelledError):
            await accepting
    finally:
        path.unlink(missing_ok=True)
        listener.close()
