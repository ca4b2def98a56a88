"""The scriptable engine's LoRA adapters. Each is the text of one file."""

import asyncio
from pathlib import Path

from llm_recover.contract.pins import Hub


class ScriptedAdapters:
    def __init__(self):
        self.texts = {}

    def at_start(self):
        return []

    def watch(self, adapters):
        self._adapters = adapters

    async def load(self, name, path, options):
        await asyncio.sleep(0.2)  # so that a promotion can overtake it
        self.texts[name] = Path(path, "adapter_model").read_text()

    async def unload(self, name):
        del self.texts[name]

    async def change(self, name=None, path=None):
        """A client's request. Returns the adapters as they are afterwards."""
        if path:
            path = await self._adapters.pin(path, Hub())
            await self.load(name, path, {})
            self._adapters.loaded(name, path, {})
        elif name:
            await self.unload(name)
            self._adapters.unloaded(name)
        return self.texts
