"""The LoRA adapters of the serving engine, which every other one is to have too."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from llm_recover.contract import operations
from llm_recover.contract.client_state import Adapter
from llm_recover.contract.control import AdaptersChanged
from llm_recover.contract.pins import Input, Location, Pin
from llm_recover.errors import RecoverError
from llm_recover.inputs import copies, pinning
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.system import tasks

# An engine reports a load before it answers the request, but on another socket.
_REPORT_SECONDS = 2


class WantedAdapters:
    """Those that clients load are copied into `folder`."""

    def __init__(
        self,
        alerts: Alerts,
        timeout: float,
        folder: Path,
        until_open_requests_end: Callable[[], Awaitable[None]],
    ) -> None:
        self._alerts = alerts
        self._timeout = timeout
        self._folder = folder
        self._until_open_requests_end = until_open_requests_end
        self._wanted: dict[str, Adapter] = {}
        self._named: dict[str, Adapter] = {}  # by the command
        self._copies: dict[str, tuple[Pin, copies.Folder]] = {}  # by the path that engines load
        self._removals: dict[str, asyncio.Task[None]] = {}

    @property
    def unpinned(self) -> list[str]:
        return [name for name, adapter in self._wanted.items() if not adapter.is_pinned]

    @property
    def pins(self) -> list[Pin]:
        return [pin for pin, _ in self._copies.values()]

    def begin_with(self, adapters: dict[str, Adapter]) -> None:
        self._wanted = adapters
        self._named = adapters

    def take_command_of(self, candidate: EngineHandle) -> None:
        self._wanted = self._wanted_in(candidate)
        self._named = candidate.given.named_adapters or {}
        candidate.given.named_adapters = None

    async def pin(self, source: Input, environment: Mapping[str, str]) -> Location:
        """Each load gets a copy of its own."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        folder = copies.Folder.new(self._folder)
        path = None
        try:
            pin = await pinning.pin(source, folder.path, environment)
            path = pin.path
        except OSError as error:
            raise RecoverError(f"cannot keep a copy of the adapter: {error}") from error
        except RecoverError:
            pass  # the hub does not have it, which the engine says in its own words
        finally:
            if path is None:
                folder.close()
        if path is None:
            return Location(source.name)
        self._copies[path] = pin, folder
        await asyncio.to_thread(folder.mend)  # which also opens its files, to restore them from
        self._remove_if_unused(path)  # the load may fail
        return Location(path)

    def change(self, change: AdaptersChanged) -> None:
        if replaced := self._wanted.get(change.name):
            self._remove_if_unused(replaced.path)
        # A new dict, since each engine keeps the one that it was given.
        self._wanted = {name: held for name, held in self._wanted.items() if name != change.name}
        if change.adapter:
            self._wanted[change.name] = change.adapter

    def is_behind(self, engine: EngineHandle) -> bool:
        return self._wanted_in(engine) != engine.given.adapters

    async def give_to(self, engine: EngineHandle) -> None:
        """An adapter that cannot be loaded raises an alert, and the engine serves without it."""
        async with engine.given.lock:
            wanted = self._wanted_in(engine)
            if wanted == engine.given.adapters or not engine.is_ready:
                return
            command = engine.links.ask_server(operations.SetAdapters(wanted))
            problems = await engine.require(command, "load its adapters", self._timeout)
            if problems is None:
                return
            engine.given.adapters = wanted
            engine.given.missing_adapters = sorted(problems)
            self._alerts.clear("adapters")
            if problems:
                named = "; ".join(f"{name!r}: {why!r}" for name, why in problems.items())
                self._alerts.set("adapters", f"{engine.id} could not load the LoRA adapter {named}")

    def _wanted_in(self, engine: EngineHandle) -> dict[str, Adapter]:
        if engine.given.named_adapters is None:
            return self._wanted
        held = self._wanted.items()
        of_clients = {name: adapter for name, adapter in held if self._named.get(name) != adapter}
        return of_clients | engine.given.named_adapters

    def _remove_if_unused(self, path: str) -> None:
        if path in self._removals:
            self._removals[path].cancel()
        if path in self._copies:
            self._removals[path] = tasks.spawn(self._remove_later(path))

    async def _remove_later(self, path: str) -> None:
        """An engine reads an evicted adapter again for a request that began with it."""
        await self._until_open_requests_end()
        await asyncio.sleep(_REPORT_SECONDS)
        del self._removals[path]
        if all(adapter.path != path for adapter in self._wanted.values()):
            _, folder = self._copies.pop(path)
            await asyncio.to_thread(folder.close)
