"""A replica's view of the snapshot directory: the one that it uses, and those it will replace."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from llm_recover.errors import DeviceError, RecoverError, UnusableSnapshotError
from llm_recover.inputs import hub, origins
from llm_recover.snapshot import dependencies
from llm_recover.snapshot.manifest import Manifest
from llm_recover.snapshot.process import cuda
from llm_recover.snapshot.store import Draft, Snapshot, SnapshotStore

logger = logging.getLogger(__name__)


def require_fresh(snapshot: Snapshot, own_folders: Collection[Path]) -> None:
    """Raise if it is stale or damaged, as far as the local disk tells without reading its data."""
    manifest = snapshot.manifest
    snapshot.verify_indexes()
    if manifest.inputs is None:
        raise UnusableSnapshotError("an earlier release took it")
    dependencies.require_same_weights(manifest.plans)
    for pin in manifest.inputs:
        if pin.origin is None and pin.input.hub:
            raise UnusableSnapshotError(f"nothing tells whether {pin.input.name} has changed")
        if changes := origins.changes(pin, own_folders):
            raise UnusableSnapshotError(f"{changes[0]} since its capture")
    dependencies.require_unchanged(manifest.images.files)


@dataclass(frozen=True)
class Wanted:
    """What a snapshot must agree with."""

    key: str
    facts: dict[str, str]
    gpus: cuda.Gpus
    hub_environment: Mapping[str, str]
    own_folders: Collection[Path]  # the replica's, which are no part of an input that holds them


class SnapshotChoice:
    def __init__(self, store: SnapshotStore, wanted: Wanted) -> None:
        self._store = store
        self.wanted = wanted
        self.current: Snapshot | None = None
        self._outdated: list[Path] = []

    async def choose(self) -> None:
        """Take the newest snapshot that fits.

        Each that was taken with other variables or secrets is marked, and never restored again.
        """
        for path in self._store.paths(self.wanted.key):
            try:
                await self._consider(path)
            except UnusableSnapshotError as error:
                self._note_outdated(path, str(error))
        if self.current is None:
            logger.info("%s has no usable snapshot of this command", self._store.directory)

    def reject(self, reason: str) -> None:
        if self.current:
            self._note_outdated(self.current.path, reason)
            self.close()

    def draft(self) -> Draft:
        self._store.remove_unfinished()
        return Draft(self._store.directory)

    def publish(self, draft: Draft, manifest: Manifest) -> None:
        self.current = draft.publish(self.wanted.key, manifest)
        while self._outdated:
            self._store.remove(self._outdated.pop())

    def close(self) -> None:
        if self.current:
            self.current.close()
            self.current = None

    async def _consider(self, path: Path) -> None:
        with ExitStack() as unless_chosen:
            snapshot = unless_chosen.enter_context(closing(Snapshot(path)))
            differing = dependencies.differing(snapshot.manifest.facts, self.wanted.facts)
            if values := [fact for fact in differing if dependencies.is_users_value(fact)]:
                snapshot.mark_replaced(f"a later start had another value for {', '.join(values)}")
                raise UnusableSnapshotError(f"{', '.join(values)} differed at its capture")
            if self.current:
                return
            if mismatch := self._other_machine(snapshot.manifest, differing):
                # It is not outdated: a replica on such a machine may share this directory.
                logger.info("the snapshot %s is not for this replica: %s", path, mismatch)
                return
            if reason := snapshot.why_replaced:
                raise UnusableSnapshotError(reason)
            await self._ask_hub(snapshot.manifest)
            await asyncio.to_thread(require_fresh, snapshot, self.wanted.own_folders)
            self.current = snapshot
            unless_chosen.pop_all()

    async def _ask_hub(self, manifest: Manifest) -> None:
        environment = self.wanted.hub_environment
        for pin in manifest.inputs or []:
            if pin.commit and not (hub.is_fixed(pin.input) or hub.is_offline(environment)):
                try:
                    # This updates the hub's cache, in which `require_fresh` looks for the commit.
                    await hub.fetch(pin.input, environment)
                except RecoverError as error:
                    raise UnusableSnapshotError(str(error)) from error

    def _note_outdated(self, path: Path, reason: str) -> None:
        logger.warning("the snapshot %s will be replaced: %s", path, reason)
        self._outdated.append(path)

    def _other_machine(self, manifest: Manifest, differing: list[str]) -> str | None:
        """How the machine of the capture differs from this one, if it does."""
        try:
            cuda.device_map(manifest.gpus, self.wanted.gpus)
        except DeviceError as error:
            return str(error)
        return f"{', '.join(differing)} differed at its capture" if differing else None
