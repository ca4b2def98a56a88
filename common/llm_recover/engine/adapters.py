"""Keeps an engine's LoRA adapters as those of the one that serves."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from llm_recover.engine.control import Adapter, AdaptersChanged
from llm_recover.errors import RecoverError
from llm_recover.gms.fingerprint import files_identity


class Host(Protocol):
    """An engine's own calls for adapters. They raise `RecoverError` if the engine says no."""

    def at_start(self) -> Iterable[tuple[str, str, dict[str, Any]]]:
        """The name, path and options of each that the command names."""

    def watch(self, adapters: "Adapters") -> None:
        """Call `loaded` and `unloaded` after each such request, and before its answer is sent."""

    async def load(self, name: str, path: str, options: dict[str, Any]) -> None: ...

    async def unload(self, name: str) -> None: ...


class Adapters:
    def __init__(self, host: Host, report: Callable[[AdaptersChanged], None]) -> None:
        self._host, self._report = host, report
        self._at_start = list(host.at_start())
        self._held = self.at_start()
        host.watch(self)

    def at_start(self) -> dict[str, Adapter]:
        """With their files as they are now, which a clone may find changed."""
        return {name: _describe(path, options) for name, path, options in self._at_start}

    def loaded(self, name: str, path: str, options: dict[str, Any]) -> None:
        self._held[name] = _describe(path, options)
        self._report(AdaptersChanged(name, self._held[name]))

    def unloaded(self, name: str) -> None:
        self._held.pop(name, None)
        self._report(AdaptersChanged(name, None))

    async def become(self, wanted: dict[str, Adapter]) -> dict[str, str]:
        """Returns why not, for each adapter that this engine now lacks."""
        problems = {}
        for name in [name for name, held in self._held.items() if wanted.get(name) != held]:
            await self._host.unload(name)  # if this fails, the engine must not serve
            del self._held[name]
        for name, adapter in wanted.items():
            try:
                if name not in self._held:
                    await self._load(name, adapter)
            except RecoverError as error:
                problems[name] = str(error)
        return problems

    async def _load(self, name: str, adapter: Adapter) -> None:
        if _identify(adapter.path) != adapter.files:
            raise RecoverError(f"the files in {adapter.path} are no longer those that were loaded")
        await self._host.load(name, adapter.path, adapter.options)
        self._held[name] = adapter


def _describe(path: str, options: dict[str, Any]) -> Adapter:
    return Adapter(path, _identify(path), options)


def _identify(path: str) -> str:
    """Empty for a name on a hub."""
    with suppress(OSError):
        if files := sorted(Path(path).expanduser().glob("adapter_*")):
            return files_identity(files)
    return ""
