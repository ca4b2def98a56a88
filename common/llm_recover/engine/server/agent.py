"""Runs in an engine's HTTP server: proves the engine, parks it, and obeys the supervisor."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

import msgspec

from llm_recover.contract import control, loaded
from llm_recover.contract.canary import SCORINGS, Canary, summarise
from llm_recover.contract.control import Values
from llm_recover.contract.plans import RankPlan
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.server.adapters import AdapterHost, LoadedAdapters


class Engine(Protocol):
    """An initialised engine. A shadow starts in the warm-up state: only its first blocks work."""

    @property
    def adapter_host(self) -> AdapterHost: ...

    def describe_inputs(self) -> Mapping[str, object]:
        """What decides its answers besides the weights, from the objects that it serves with."""

    async def warm_up(self) -> None:
        """Run whatever the first real request would otherwise wait for."""

    async def score_canary(self) -> Canary:
        """Score `canary_tokens` alone and uncached. It may be asked several times."""

    async def plans(self) -> list[RankPlan]: ...

    async def park(self) -> None:
        """Pause the scheduler, reset the caches and drop the KV pages."""

    async def promote(self, timeout: float) -> dict[str, float]:
        """Back all KV pages and resume. Returns the seconds that each phase took."""

    def check(self) -> None:
        """Raise if the engine knows that it has failed."""

    async def ping(self) -> bool:
        """Once the scheduler's loop has come round: whether it has requests that could run."""

    async def release(self) -> None:
        """Parked, give up what a CUDA checkpoint cannot hold, apart from the weights."""

    async def enter_warm_up(self) -> None:
        """Undo `release`, and go from parked to the warm-up state."""


class Agent:
    def __init__(self, engine: Engine, lifeline: Lifeline) -> None:
        self._engine, self._lifeline = engine, lifeline
        self._loop = asyncio.get_running_loop()
        self._adapters = LoadedAdapters(engine.adapter_host, lifeline.send)
        self._loaded: dict[str, str] = {}
        self._offer("set_adapters", self._set_adapters)
        self._offer("check", self._check)
        self._offer("ping", self._ping)
        self._offer("promote", self._promote)
        self._offer("release", self._release)
        self._offer("prove", self._prove)

    async def start(self) -> None:
        with self._lifeline.failures_reported():
            self._loaded = loaded.digests(self._engine.describe_inputs())
            await self._engine.warm_up()
            await self._report_ready()

    async def _report_ready(self) -> None:
        canary, plans = await self._score_canary(), await self._engine.plans()
        ready = control.Ready(canary, plans, self._adapters.at_start, self._loaded)
        if self._lifeline.assignment.is_shadow:
            await self._engine.park()
        self._lifeline.send(ready)

    async def _score_canary(self) -> Canary:
        """Once, if that reproduces the first engine's: a recovery may be waiting."""
        runs, reference = [await self._engine.score_canary()], self._lifeline.assignment.canary
        if reference is None or runs[0].mismatch(reference):
            runs += [await self._engine.score_canary() for _ in range(SCORINGS - 1)]
        return summarise(runs)

    def _offer(
        self, operation: control.Operation, work: Callable[..., Coroutine[Any, Any, Values]]
    ) -> None:
        self._lifeline.offer(operation, functools.partial(self._on_loop, work))

    def _on_loop(
        self, work: Callable[..., Coroutine[Any, Any, Values]], **arguments: Any
    ) -> Future[Values]:
        return asyncio.run_coroutine_threadsafe(work(**arguments), self._loop)

    async def _check(self) -> Values:
        self._engine.check()
        return {}

    async def _ping(self) -> Values:
        self._engine.check()
        return {"has_work": await self._engine.ping()}

    async def _set_adapters(self, wanted: Values) -> Values:
        return await self._adapters.become(msgspec.convert(wanted, dict[str, control.Adapter]))

    async def _promote(self, timeout: float) -> Values:
        self._engine.check()
        return await self._engine.promote(timeout)

    async def _release(self) -> Values:
        await self._engine.release()
        return {}

    async def _prove(self) -> Values:
        await self._engine.enter_warm_up()
        await self._report_ready()
        return {}
