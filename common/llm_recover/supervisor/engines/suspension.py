"""Cuts a parked engine's ties to the outside for its capture, and makes them again."""

import asyncio
from contextlib import closing
from pathlib import Path

from llm_recover.contract import control, operations
from llm_recover.contract.control import WAKE_SOCKETS
from llm_recover.errors import ProtocolError
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.link import CommandError
from llm_recover.system import scarcity, unix
from llm_recover.system.wire import AsyncChannel

# A resumed engine has only to map its weights and score the canary.
_TIMEOUT_SECONDS = 300


async def suspend(engine: EngineHandle) -> set[str] | None:
    """Returns the files that it has imported, or None if it has failed."""
    return await engine.require(_suspend(engine), "suspend itself", _TIMEOUT_SECONDS)


async def resume(engine: EngineHandle, control_socket: Path) -> None:
    """Have a suspended engine, or a clone of one, join us, prove itself and park."""
    if not engine.is_dead:
        engine.is_suspended = False
        await engine.require(_resume(engine, control_socket), "resume", _TIMEOUT_SECONDS)


async def _suspend(engine: EngineHandle) -> set[str]:
    await engine.links.ask_server(operations.Release())
    engine.is_ready = False
    engine.is_suspended = True
    imported = await asyncio.gather(*(link.ask(operations.Suspend()) for link in engine.links))
    for link in engine.links:
        await link.ended.wait()
    engine.links.clear()
    return {file for files in imported for file in files}


async def _resume(engine: EngineHandle, control_socket: Path) -> None:
    assert engine.tree.sandbox is not None
    message = control.Resume(engine.id, str(control_socket))
    await scarcity.until_spare()  # without one, `glob` may find nothing and not say why
    sockets = list(engine.http_socket.parent.glob(WAKE_SOCKETS))
    await asyncio.gather(*(_wake(path, message) for path in sockets))
    await engine.tree.sandbox.connect()
    await engine.links.ask_server(operations.Prove())


async def _wake(path: Path, message: control.Resume) -> None:
    try:
        sock = await scarcity.retry_call(unix.connect, path, timeout=1)
        with closing(AsyncChannel(sock, control.SUPERVISOR)) as channel:
            await channel.send(message)
            await channel.receive()
    except (OSError, ProtocolError) as error:
        raise CommandError(f"one of its processes did not resume: {error}") from error
