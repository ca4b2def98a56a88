"""One set of pinned inputs: a command, its environment, and the files that these name."""

import asyncio
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from llm_recover.contract.pins import Input, Location, Pin
from llm_recover.contract.plans import WeightsPlan
from llm_recover.contract.plugin import Service
from llm_recover.errors import RecoverError
from llm_recover.gms.fingerprint import changed_files
from llm_recover.inputs import copies, hub, origins, pinning
from llm_recover.system import scarcity

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1  # a network file system may hang, and `status` must not


class Inputs:
    """An input is pinned when an engine first names it, and stays so until `close`.

    The copies lie in `store`. `ours` are the replica's own folders, which belong to no input.
    """

    def __init__(
        self,
        command: Sequence[str],
        service: Service,
        environment: Mapping[str, str],
        store: Path,
        ours: Collection[Path],
    ) -> None:
        self.typed_command = list(command)
        self.command = list(command)  # with the copy of its --config
        self.environment = dict(environment)
        self.hub_environment = dict(environment)
        if service.hub_token:
            self.hub_environment["HF_TOKEN"] = service.hub_token
        self.store = store
        self.ours = ours
        self._service = service
        self._pins: dict[Input, Pin] = {}
        self._downloading: set[Input] = set()  # the first engine is yet to fetch their weights
        self._inherited: dict[str, Pin] = {}  # by path
        self._folders = ExitStack()
        self._lock = asyncio.Lock()
        self._looking: asyncio.Future[list[str]] | None = None
        self._changes: list[str] = []

    @property
    def pins(self) -> list[Pin]:
        return list(self._pins.values())

    @property
    def typed_names(self) -> dict[str, str]:
        """By pinned path. A clone may have been captured under other names."""
        return {
            pin.path: pin.input.name for pin in [*self._inherited.values(), *self.pins] if pin.path
        }

    async def begin(self) -> None:
        await asyncio.to_thread(copies.remove_abandoned, self.store)
        if config_file := self._service.config_file:
            pinned = await self.locate(Input(config_file, "files"))
            self.command = _with_config(self.command, config_file, pinned.path)

    def anew(self) -> "Inputs":
        """With the same command and configuration, and no other pin. It needs no `begin`."""
        return Inputs(self.command, self._service, self.environment, self.store, self.ours)

    def pin_of(self, located: Input) -> Pin:
        return self._pins[located]

    async def locate(self, source: Input) -> Location:
        async with self._lock:
            if source not in self._pins:
                await scarcity.retry(lambda: self._pin(source))
                await scarcity.retry_in_thread(copies.mend_all)  # which keeps the new files
        pin = self._pins[source]
        revision = pin.commit or (source.hub.revision if source.hub else None)
        if pin.path is None or source in self._downloading:
            return Location(source.name, revision)
        return Location(pin.path, revision)

    async def take_downloads(self) -> None:
        """Once the first engine has loaded. No later one needs the hub."""
        async with self._lock:
            for source in list(self._downloading):
                try:
                    pin = await scarcity.retry_in_thread(pinning.take_files, self._pins[source])
                except OSError as error:
                    logger.error("later engines must find %s on the hub: %s", source.name, error)
                    continue
                self._pins[source] = pin
                self._downloading.remove(source)

    async def inherit(self, pins: Iterable[Pin]) -> None:
        """Those of a snapshot, which are known to be as the originals are now."""
        async with self._lock:
            for pin in pins:
                if pin.path and pin.path not in self._inherited:
                    self._hold(
                        await scarcity.retry_call(copies.Folder.around, pin.path, self.store)
                    )
                    await scarcity.retry_in_thread(pinning.restore, pin)
                    self._inherited[pin.path] = pin
                self._pins.setdefault(pin.input, pin)

    def require_weights(self, plans: Sequence[WeightsPlan]) -> None:
        """Before they are read again. It blocks."""
        models = [pin for pin in self.pins if pin.input.kind == "model"]
        if all(plan.files for plan in plans):
            lost = [file for plan in plans for file in changed_files(plan.files)]
        else:  # its loader does not say which files it read
            lost = [file for pin in models for file in origins.lost_weights(pin)]
            lost += [pin.input.name for pin in models if pin.origin is None]
        if lost:
            raise RecoverError(
                "the weights that this replica started with can no longer be had: "
                f"{lost[0]} has changed, is gone or cannot be checked"
            )

    async def changes(self) -> list[str]:
        """How the originals differ by now. If the disk is slow, as they did at the last look."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.get_running_loop().run_in_executor(None, self._look, self.pins)
        with suppress(TimeoutError):
            self._changes = await asyncio.wait_for(asyncio.shield(self._looking), _LOOK_SECONDS)
        return self._changes

    def close(self) -> None:
        self._folders.close()

    async def _pin(self, source: Input) -> None:
        folder = self._hold(copies.Folder.new(self.store))
        try:
            pin = await pinning.pin(source, folder.path, self.hub_environment, self.ours)
        except OSError as error:
            raise RecoverError(f"cannot copy {source.name} to {self.store}: {error}") from error
        self._pins[source] = pin
        if pin.commit:
            logger.info("%s is pinned to the commit %s", source.name, pin.commit)
            if source.kind == "model" and not hub.is_offline(self.environment):
                self._downloading.add(source)

    def _hold(self, folder: copies.Folder) -> copies.Folder:
        return self._folders.enter_context(closing(folder))

    def _look(self, pins: list[Pin]) -> list[str]:
        found = [change for pin in pins for change in origins.changes(pin, self.ours)]
        return list(dict.fromkeys(found))


def _with_config(command: list[str], typed: str, pinned: str) -> list[str]:
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        if word == f"--config={typed}":
            words.append(f"--config={pinned}")
        else:
            words.append(pinned if (previous, word) == ("--config", typed) else word)
    return words
