"""Runs in an engine's HTTP server: proves the engine, parks it, and obeys the supervisor."""

from collections.abc import Mapping
from typing import Protocol

from llm_recover.contract import control, loaded, operations
from llm_recover.contract.canary import SCORINGS, Canary, summarise
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.plans import RankPlan
from llm_recover.contract.roles import Role
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.server import inputs, several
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
        """Score `canary_tokens` alone and uncached, on each data-parallel rank in turn.

        It may be asked several times.
        """

    async def plans(self) -> list[RankPlan]: ...

    async def park(self) -> None:
        """Pause the scheduler, reset the caches and drop the KV pages."""

    async def promote(self, timeout: float, verdict: KvVerdict) -> Promotion:
        """Map all KV pages, keep what the verdict allows, and resume."""

    async def connect(self) -> None:
        """Open the KV cache to the peers, stores and host pools that the command names, if any.

        The first engine is asked once it is proved, and any other if its `Promotion` says so.
        """
        return

    def check(self) -> None:
        """Raise if the engine knows that it has failed."""

    async def ping(self) -> bool:
        """Once the scheduler's loop has come round: whether it has requests that could run."""

    async def ping_rank(self, dp: int) -> bool:
        """The same for one data-parallel rank. Only an engine that has several is asked."""
        return await self.ping()

    async def release(self) -> None:
        """Parked, give up what a CUDA checkpoint cannot hold, apart from the weights."""

    async def enter_warm_up(self) -> None:
        """Undo `release`, and go from parked to the warm-up state."""


class Agent:
    def __init__(self, engine: Engine, lifeline: Lifeline) -> None:
        self._engine = engine
        self._lifeline = lifeline
        self._adapters = LoadedAdapters(engine.adapter_host, lifeline.send)
        self._loaded: dict[str, str] = {}
        lifeline.offer_on_loop(operations.Check, self._check)
        lifeline.offer_on_loop(operations.Ping, self._ping)
        lifeline.offer_on_loop(operations.Promote, self._promote)
        lifeline.offer_on_loop(operations.Connect, self._connect)
        lifeline.offer_on_loop(operations.Prove, self._prove)
        lifeline.offer_on_loop(operations.Answer, self._answer)
        lifeline.offer_on_loop(operations.Release, self._release)
        lifeline.offer_on_loop(operations.SetAdapters, self._set_adapters)
        lifeline.after_resume.append(self._take_typed_names)

    async def start(self) -> None:
        with self._lifeline.failures_reported():
            self._loaded = loaded.digests(self._engine.describe_inputs())
            await self._engine.warm_up()
            several.report_warm()
            if self._lifeline.role is Role.SERVER:
                await several.until_all_are_warm()
                await self._report_ready()

    async def _report_ready(self) -> None:
        canary = await self._score_canary()
        plans = await self._engine.plans()
        if self._lifeline.assignment.is_shadow:
            await self._engine.park()
        else:
            await self._engine.connect()
        self._lifeline.send(control.Ready(canary, plans, self._adapters.at_start, self._loaded))

    async def _score_canary(self) -> Canary:
        """Only once, if that reproduces the first engine's: a recovery may be waiting."""
        reference = self._lifeline.assignment.canary
        runs = [await self._engine.score_canary()]
        if reference is None or runs[0].mismatch(reference):
            runs += [await self._engine.score_canary() for _ in range(SCORINGS - 1)]
        return summarise(runs)

    def _take_typed_names(self) -> None:
        for path, name in self._lifeline.assignment.typed_names.items():
            inputs.remember(path, name)

    async def _check(self, _: operations.Check) -> None:
        self._engine.check()

    async def _ping(self, ping: operations.Ping) -> bool:
        self._engine.check()
        if ping.dp is None:
            return await self._engine.ping()
        return await self._engine.ping_rank(ping.dp)

    async def _promote(self, promote: operations.Promote) -> Promotion:
        self._engine.check()
        return await self._engine.promote(promote.timeout, promote.verdict)

    async def _connect(self, _: operations.Connect) -> None:
        await self._engine.connect()

    async def _prove(self, _: operations.Prove) -> None:
        await self._engine.enter_warm_up()
        await self._report_ready()

    async def _answer(self, _: operations.Answer) -> None:
        await self._engine.score_canary()  # beside clients' requests its values prove nothing

    async def _release(self, _: operations.Release) -> None:
        await self._engine.release()

    async def _set_adapters(self, operation: operations.SetAdapters) -> dict[str, str]:
        return await self._adapters.become(operation.wanted)
