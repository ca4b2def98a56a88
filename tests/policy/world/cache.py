"""The KV cache, its lender and the fence."""

import asyncio
from dataclasses import dataclass, field

from llm_recover.contract.kv import KvVerdict


@dataclass
class Pages:
    writers: list = field(default_factory=list)  # engines whose kernels may still run
    is_doubted: bool = False
    is_scribbled: bool = False
    adopted_by: object = None
    flavour: str | None = None  # of the engines that have filled them


class FakeCache:
    def __init__(self, world):
        self.fence = self
        self.pages = None
        self._world = world

    def take_over(self, engine, verdict):
        """Returns the tokens that the engine keeps."""
        if not self._world.options.keep_kv or engine.is_dead:
            return 0
        is_new = self.pages is None
        pages = self.pages = self.pages or Pages()
        self._world.require(not pages.writers, "two engines may write to one KV cache")
        is_unverified = pages.is_scribbled and verdict is KvVerdict.KEEP
        self._world.require(not is_unverified, "a KV cache was kept unverified after a fault")
        pages.writers.append(engine)
        pages.is_scribbled = False
        if is_new or verdict is KvVerdict.EMPTY:
            pages.is_doubted = False
            pages.adopted_by = None
            pages.flavour = engine.flavour
            return 0
        self._world.require(pages.flavour == engine.flavour, "another model's KV cache was kept")
        pages.adopted_by = engine
        return 1

    def misleads(self, engine):
        return self.pages and self.pages.is_doubted and self.pages.adopted_by is engine

    def cast_doubt(self):
        if self.pages:
            self.pages.is_doubted = True

    def scribble(self, engine):
        if self.pages and engine in self.pages.writers:
            self.pages.is_scribbled = True

    def drop(self):
        self.pages = None
        return asyncio.sleep(0)

    async def wait(self):
        pages = self.pages
        await self._world.moment()
        if self._world.is_restless and self._world.happens(0.15):
            await self._world.some_seconds()
            return False
        if pages:
            pages.writers = [engine for engine in pages.writers if not engine.is_dead]
        return True

    def close(self):
        pass
