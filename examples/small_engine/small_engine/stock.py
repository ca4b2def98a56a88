"""The engine without recovery. `recover/protected.py` puts the same parts together with it."""

import asyncio
import functools

import torch
import uvicorn

from small_engine.api import Api, run_server
from small_engine.cache import IDLE_SLOT, plan_cache
from small_engine.generation import generate
from small_engine.models import recipe_for
from small_engine.scheduler import Scheduler
from small_engine.settings import Settings
from small_engine.slots import Slots
from small_engine.step import Step


def serve(settings: Settings) -> None:
    recipe = recipe_for(settings)
    layout = plan_cache(recipe, settings.kv_cache_size)
    model = recipe.load()
    cache = layout.view(torch.zeros(layout.nbytes, dtype=torch.uint8, device=recipe.device))
    scheduler = Scheduler(Step(model, cache), Slots(range(IDLE_SLOT + 1, layout.slots)))
    api = Api(recipe, layout, functools.partial(generate, scheduler))
    config = uvicorn.Config(api.app, settings.host, settings.port, access_log=False)
    asyncio.run(run_server(config, scheduler))
