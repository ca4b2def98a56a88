"""Runs in an engine's HTTP server: proves the engine, parks it, and obeys the supervisor."""

import asyncio
import traceback
from typing import Protocol

from llm_recover import unix
from llm_recover.engine import control
from llm_recover.engine.canary import Canary
from llm_recover.engine.lifeline import Lifeline, control_socket
from llm_recover.errors import ProtocolError
from llm_recover.wire import AsyncChannel


class Engine(Protocol):
    """An initialised engine. A shadow starts in the probe state: only its first blocks work."""

    async def warm_up(self) -> None:
        """Run whatever the first real request would otherwise wait for."""

    async def score_canary(self) -> Canary:
        """Score `canary_tokens` alone and uncached."""

    async def plans(self) -> list[control.RankPlan]: ...

    async def park(self) -> None:
        """Pause the scheduler, reset the caches and drop the KV pages."""

    async def promote(self, timeout: float) -> dict[str, float]:
        """Back all KV pages and resume. Returns the seconds that each phase took."""

    def check(self) -> None:
        """Raise if the engine knows that it has failed."""

    async def ping(self) -> None:
        """Return once the engine's main loop has come round."""


async def run_agent(engine: Engine, lifeline: Lifeline) -> None:
    """Never returns: an engine ends by being killed."""
    with lifeline.failures_reported():
        await engine.warm_up()
        ready = control.Ready(
            lifeline.assignment.engine, await engine.score_canary(), await engine.plans()
        )
        if lifeline.assignment.is_shadow:
            await engine.park()
        channel = AsyncChannel(unix.connect(control_socket(), timeout=60), control.CLIENT)
        await channel.send(ready)
        async with asyncio.TaskGroup() as commands:
            while True:
                command = await channel.receive()
                if not isinstance(command, control.Command):
                    raise ProtocolError(f"expected a command, not {command}")
                commands.create_task(_obey(engine, command, channel))


async def _obey(
    engine: Engine, command: control.Command, channel: AsyncChannel[control.FromSupervisor]
) -> None:
    phases: dict[str, float] = {}
    failure = None
    try:
        engine.check()
        if command.operation == "promote":
            # A little less, so that the engine's reason for giving up arrives before the deadline.
            phases = await engine.promote(0.9 * command.timeout)
        elif command.operation == "ping":
            await engine.ping()
    except Exception as error:
        failure = f"{command.operation} failed: {error}\n{traceback.format_exc()}"
    await channel.send(control.Result(command.id, phases, failure))
