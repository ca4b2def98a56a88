"""Keeps an engine's LoRA adapters as those of the one that serves.

An engine loads an adapter only from a pinned copy, so equal paths mean equal weights.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from llm_recover.contract.client_state import Adapter
from llm_recover.contract.control import AdaptersChanged
from llm_recover.contract.pins import Hub
from llm_recover.engine.server import inputs
from llm_recover.errors import RecoverError


class AdapterHost(Protocol):
    """An engine's own calls for adapters. They raise `RecoverError` if the engine says no."""

    def at_start(self) -> Iterable[tuple[str, str, dict[str, Any]]]:
        """The name, path and options of each that the command names."""

    def watch(self, adapters: "LoadedAdapters") -> None:
        """Load what a client names from the path that `pin` gives.

        Call `loaded` and `unloaded` after each such request, and before its answer is sent.
        """

    async def load(self, name: str, path: str, options: dict[str, Any]) -> None: ...

    async def unload(self, name: str) -> None: ...


class LoadedAdapters:
    def __init__(self, host: AdapterHost, report: Callable[[AdaptersChanged], None]) -> None:
        self._host = host
        self._report = report
        self.at_start = {name: _describe(path, options) for name, path, options in host.at_start()}
        self._held = dict(self.at_start)
        host.watch(self)

    async def pin(self, typed_path: str, hub: Hub | None) -> str:
        return await asyncio.to_thread(inputs.pin_adapter, typed_path, hub)

    def loaded(self, name: str, path: str, options: dict[str, Any]) -> None:
        self._drop(name)
        self._held[name] = _describe(path, options)
        self._report(AdaptersChanged(name, self._held[name]))

    def unloaded(self, name: str) -> None:
        self._drop(name)
        self._report(AdaptersChanged(name, None))

    async def become(self, wanted: dict[str, Adapter]) -> dict[str, str]:
        """Returns why not, for each adapter that this engine now lacks."""
        problems = {}
        for name, held in list(self._held.items()):
            if wanted.get(name) != held or not held.is_pinned:
                await self._host.unload(name)  # if this fails, the engine must not serve
                self._drop(name)
        for name, adapter in wanted.items():
            try:
                if name not in self._held:
                    await self._load(name, adapter)
            except RecoverError as error:
                problems[name] = str(error)
        return problems

    async def _load(self, name: str, adapter: Adapter) -> None:
        if not adapter.is_pinned:
            raise RecoverError("no copy of it could be kept, so it may have changed")
        await self._host.load(name, adapter.path, adapter.options)
        inputs.remember(adapter.path, adapter.typed_path)
        self._held[name] = adapter

    def _drop(self, name: str) -> None:
        if held := self._held.pop(name, None):
            inputs.forget(held.path)


def _describe(path: str, options: dict[str, Any]) -> Adapter:
    return Adapter(path, inputs.typed_name(path), options)
