"""The engine as the agent sees it: `llm_recover.engine.server.agent.Engine`."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llm_recover.contract.canary import Canary, canary_tokens
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.rank.weights import RankWeights
from llm_recover.engine.server.adapters import AdapterHost, LoadedAdapters
from llm_recover.engine.server.agent import Engine
from llm_recover.engine.server.warm_up import send_warm_up_requests
from llm_recover.errors import RecoverError
from small_engine.cache import IDLE_SLOT
from small_engine.models import Recipe
from small_engine.recover.memory import WARM_UP_SLOTS, CacheMemory
from small_engine.scheduler import Scheduler


class NoAdapters(AdapterHost):
    def at_start(self) -> Iterable[tuple[str, str, dict[str, Any]]]:
        return []

    def watch(self, adapters: LoadedAdapters) -> None:
        """No route loads one."""

    async def load(self, name: str, path: str, options: dict[str, Any]) -> None:
        raise RecoverError("the small engine has no LoRA adapters")

    async def unload(self, name: str) -> None:
        raise RecoverError("the small engine has no LoRA adapters")


@dataclass
class SmallEngine(Engine):
    lifeline: Lifeline
    recipe: Recipe
    weights: RankWeights
    memory: CacheMemory
    kv_plan: KvPlan
    scheduler: Scheduler

    @property
    def adapter_host(self) -> AdapterHost:
        return NoAdapters()

    def describe_inputs(self) -> dict[str, object]:
        return {
            "configuration": self.recipe.config.to_json_string(),
            "tokenizer": self.recipe.tokenizer.encode("A sample, of 12 words or less."),
        }

    async def warm_up(self) -> None:
        await send_warm_up_requests(self.lifeline.assignment.http_socket, api_key=None, extra={})
        if not self.lifeline.assignment.is_shadow:  # the first engine serves without a promotion
            await self.promote(timeout=0, verdict=KvVerdict.EMPTY)

    async def score_canary(self) -> Canary:
        """Prefill and decode are the same step, so one token after another proves both."""
        tokens = canary_tokens(self.recipe.config.vocab_size, self.recipe.context)
        scores = []
        async with self.scheduler.slots.take() as slot:
            for end in range(1, len(tokens)):
                logprobs = await self.scheduler.predict(slot, tokens[:end])
                scores.append(logprobs[tokens[end]].item())
        return Canary(self.recipe.dtype_name, scores)

    async def plans(self) -> list[RankPlan]:
        return [RankPlan(self.weights.plan, self.kv_plan)]

    async def park(self) -> None:
        """The scheduler rests when it has no request."""
        self.scheduler.slots.reset(WARM_UP_SLOTS, holding={})
        await self.scheduler.between_steps(self.memory.kv.park)

    async def promote(self, timeout: float, verdict: KvVerdict) -> Promotion:
        memory = self.memory
        began = time.perf_counter()
        await self.scheduler.between_steps(lambda: memory.map_all(timeout))
        mapped = time.perf_counter()
        why_none_kept = await self.scheduler.between_steps(lambda: memory.adopt(verdict))
        holding = memory.kept.holding() if memory.kept else {}
        adopted = time.perf_counter()
        self.scheduler.slots.reset(range(IDLE_SLOT + 1, memory.layout.slots), holding)
        phases = {
            "back_kv": mapped - began,
            "adopt_kv": adopted - mapped,
            "resume": time.perf_counter() - adopted,
        }
        return Promotion(phases, sum(map(len, holding.values())), why_none_kept)

    def check(self) -> None:
        """A failed step is reported at once and ends the process, so there is nothing to find."""

    async def ping(self) -> bool:
        await self.scheduler.between_steps(lambda: None)
        return self.scheduler.has_work

    async def release(self) -> None:
        """With one rank, nothing but the weights is shared."""

    async def enter_warm_up(self) -> None:
        await self.scheduler.between_steps(self.memory.kv.back_warm_up_pages)
