"""The engine under a supervisor. Compare it with `stock.py`."""

import asyncio
import dataclasses
import functools
from collections.abc import Sequence

import torch
import uvicorn

from llm_recover.contract.pins import Hub
from llm_recover.engine import progress
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.server import inputs
from llm_recover.engine.server.asgi import AgentMiddleware
from small_engine.api import Api, run_server
from small_engine.cache import plan_cache
from small_engine.models import SEEDED, recipe_for
from small_engine.recover.engine import SmallEngine
from small_engine.recover.memory import WARM_UP_SLOTS, CacheMemory
from small_engine.recover.streams import generate_resumably
from small_engine.recover.weights import share_model
from small_engine.scheduler import Scheduler
from small_engine.settings import Settings
from small_engine.slots import Slots
from small_engine.step import Row, Step

_KEEP_ALIVE_SECONDS = 3600  # the gateway keeps its connections, and must be the one to end them


def serve(settings: Settings, lifeline: Lifeline) -> None:
    recipe = recipe_for(_pinned(settings))
    recipe.name = settings.model  # clients know it by this name, and not by its pinned path
    memory = CacheMemory(plan_cache(recipe, settings.kv_cache_size), recipe.device, lifeline)
    model, weights = share_model(recipe, lifeline)
    step, kv_plan = memory.make_step(model, weights.shared.nbytes)
    reported_step = functools.partial(_reported_step, step, memory, lifeline)
    scheduler = Scheduler(reported_step, Slots(WARM_UP_SLOTS))
    engine = SmallEngine(lifeline, recipe, weights, memory, kv_plan, scheduler)
    api = Api(recipe, memory.layout, functools.partial(generate_resumably, scheduler))
    api.app.add_middleware(AgentMiddleware, make_engine=lambda *_: engine)
    config = uvicorn.Config(
        api.app,
        uds=lifeline.assignment.http_socket,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        access_log=False,
    )
    asyncio.run(run_server(config, scheduler))


def _pinned(settings: Settings) -> Settings:
    """So that every engine of the replica reads the same files."""
    if settings.model.startswith(SEEDED):
        return settings
    model = inputs.pin(settings.model, "model", Hub(settings.revision))
    return dataclasses.replace(settings, model=model.path, revision=model.revision)


def _reported_step(
    step: Step, memory: CacheMemory, lifeline: Lifeline, rows: Sequence[Row]
) -> torch.Tensor:
    progress.count_step()
    with lifeline.failures_reported():  # before the server ends its streams with errors
        if memory.kept:
            memory.kept.before_step(rows)
        return step(rows)
