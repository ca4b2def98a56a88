"""Answers a connection to the supervisor's socket, from an engine or from an operator."""

import asyncio
import logging
import socket
from collections.abc import Awaitable
from contextlib import closing, suppress

from llm_recover.contract import control
from llm_recover.contract.kv_events import Announced, ListAnnounced
from llm_recover.contract.pins import Location
from llm_recover.contract.status import Status
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.supervisor.desk import Desk
from llm_recover.supervisor.engines.link import Link
from llm_recover.system import unix
from llm_recover.system.waiting import ends_within
from llm_recover.system.wire import AsyncChannel

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.1


async def serve_connection(desk: Desk, sock: socket.socket) -> None:
    channel = AsyncChannel(sock, control.SUPERVISOR)
    host = desk.host
    responses = host.client_state.responses
    with closing(channel), suppress(OSError):  # the peer went away
        if not unix.peer_of(sock).trusted:
            return
        try:
            opening = await channel.receive()
        except ProtocolError as error:
            logger.error("on the control socket: %s", error)
            return
        match opening:
            case control.Join(engine) if engine in host.engines:
                await host.engines[engine].serve_lifeline(Link(opening, channel))
            case control.PinInput(source, engine):
                await channel.send(await _pinned(desk.locate(source, engine)))
            case control.PinAdapter(source):
                environment = host.launcher.inputs.hub_environment
                await channel.send(
                    await _pinned(host.client_state.adapters.pin(source, environment))
                )
            case control.FindAdapter(path):
                await channel.send(await _pinned(desk.find_adapter(path)))
            case control.SaveResponse(response_id, record):
                responses.save(response_id, record)
                await channel.send(control.Saved())
            case control.FindResponse(response_id):
                await channel.send(control.FoundResponse(responses.find(response_id)))
            case ListAnnounced(port):
                await channel.send(Announced(host.kv_events.announced(port)))
            case control.GetStatus():
                await channel.send(await desk.status())
            case control.FailOver(timeout):
                await channel.send(await _handed_over(desk, timeout))
            case control.Reload():
                await channel.send(await _reloaded(desk, opening, channel))


async def _pinned(pinning: Awaitable[Location]) -> control.Pinned | control.Refused:
    try:
        return control.Pinned(await pinning)
    except RecoverError as error:
        return control.Refused(str(error))


async def _handed_over(desk: Desk, timeout: float) -> Status | control.Refused:
    try:
        return await desk.hand_over(timeout)
    except RecoverError as error:
        logger.warning("no handover: %s", error)
        return control.Refused(str(error))


async def _reloaded(
    desk: Desk, request: control.Reload, channel: AsyncChannel[control.ToSupervisor]
) -> Status | control.Refused:
    try:
        reloading, outcome = desk.reload(request)
    except RecoverError as error:
        return control.Refused(str(error))
    told = None
    try:
        while not outcome.done():
            if reloading.progress != told:
                told = reloading.progress
                await channel.send(control.Progress(told))
            if await ends_within(_PROGRESS_SECONDS, channel.readable()):
                raise ConnectionAbortedError
    finally:
        reloading.cancel()
    failure = await asyncio.shield(outcome)
    return control.Refused(failure) if failure else await desk.status()
