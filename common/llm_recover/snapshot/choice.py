"""A replica's view of the snapshot directory: the one that it uses, and those it will replace."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from llm_recover.contract.pins import Pin
from llm_recover.contract.plans import RankPlan
from llm_recover.errors import DeviceError, UnusableSnapshotError
from llm_recover.snapshot import dependencies, libraries, limit, relocation
from llm_recover.snapshot.manifest import Folder, Manifest
from llm_recover.snapshot.process import cuda
from llm_recover.snapshot.relocation import Whereabouts
from llm_recover.snapshot.store import Draft, Snapshot, SnapshotStore

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    """What a snapshot's manifest names, as it is on this machine."""

    pins: list[Pin]
    plans: list[RankPlan]
    stamps: Mapping[str, str]  # of the installation's files, which must stay so


async def require_fresh(snapshot: Snapshot, where: Whereabouts) -> Found:
    """Raise if it is stale or damaged, as far as can be told without reading its data."""
    manifest = snapshot.manifest
    await asyncio.to_thread(snapshot.verify_indexes)
    if manifest.is_of_an_earlier_release:
        raise UnusableSnapshotError("an earlier release took it")
    stamps = await libraries.require_same(manifest.images, snapshot.same_files)
    pins, plans = await relocation.find_inputs(manifest, where, snapshot.same_files)
    return Found(pins, plans, stamps)


@dataclass(frozen=True)
class Wanted:
    """What a snapshot must agree with."""

    key: str
    facts: dict[str, str]
    gpus: cuda.Gpus
    where: Whereabouts
    folders: list[Folder] = field(default_factory=list)  # those that may have moved


class SnapshotChoice:
    def __init__(self, store: SnapshotStore, wanted: Wanted, size_limit: int | None) -> None:
        self._store = store
        self.wanted = wanted
        self._size_limit = size_limit
        self.current: Snapshot | None = None
        self.found = Found([], [], {})  # of the current one
        self._considered: set[Path] = set()
        self._outdated: list[Path] = []

    async def choose(self) -> None:
        """Take the newest snapshot that fits.

        Each that was taken with other variables or secrets is marked, and never restored again.
        """
        await self._consider_new()
        if self.current is None:
            logger.info("%s has no usable snapshot of this command", self._store.directory)
        await asyncio.to_thread(limit.enforce, self._store, self._size_limit)

    def reject(self, reason: str) -> None:
        if self.current:
            self._note_outdated(self.current.path, reason)
            self.close()

    def retire(self, reason: str) -> None:
        """It blocks. The snapshot goes too, unless it is in use or was made to be kept."""
        if snapshot := self.current:
            with suppress(OSError):  # the store may be read-only
                snapshot.mark_replaced(reason)
                is_kept = snapshot.is_kept
                self.close()
                if not is_kept:
                    self._store.remove(snapshot.path)

    def draft(self) -> Draft:
        self._store.remove_unfinished()
        return Draft(self._store.directory)

    async def publish(self, draft: Draft, manifest: Manifest) -> None:
        """Unless another replica has meanwhile published its like, which is then used instead."""
        async with self._store.turn_to_publish():
            await self._consider_new(like=manifest)
            if self.current:
                logger.info("another replica has taken this snapshot too: %s", self.current.path)
            else:
                stamps = libraries.of_installation(manifest.images, manifest.images.files)
                self.found = Found(manifest.inputs or [], manifest.plans, stamps)
                await asyncio.to_thread(self._publish, draft, manifest)
        await asyncio.to_thread(self._make_room)

    def close(self) -> None:
        if self.current:
            self.current.note_use()
            self.current.close()
            self.current = None

    def _publish(self, draft: Draft, manifest: Manifest) -> None:
        self.current = draft.publish(self.wanted.key, manifest)
        self._considered.add(self.current.path)

    def _make_room(self) -> None:
        while self._outdated:
            self._store.remove(self._outdated.pop())
        limit.enforce(self._store, self._size_limit)

    async def _consider_new(self, like: Manifest | None = None) -> None:
        for path in self._store.paths(self.wanted.key):
            if path not in self._considered:
                self._considered.add(path)
                try:
                    await self._consider(path, like)
                except UnusableSnapshotError as error:
                    self._note_outdated(path, str(error))

    async def _consider(self, path: Path, like: Manifest | None) -> None:
        with ExitStack() as unless_chosen:
            snapshot = unless_chosen.enter_context(closing(Snapshot(path)))
            pairs = zip(snapshot.manifest.folders or [], self.wanted.folders, strict=False)
            moved = {then.path: now for then, now in pairs if then != now}
            try:
                found = await self._find(snapshot, moved, like)
            except UnusableSnapshotError as error:
                if not moved:
                    raise
                # It may be of another model, whose replicas share this directory.
                logger.info("the snapshot %s is not for this replica: %s", path, error)
                return
            if found:
                self.current = snapshot
                self.found = found
                snapshot.note_use()
                unless_chosen.pop_all()

    async def _find(
        self, snapshot: Snapshot, moved: Mapping[str, Folder], like: Manifest | None
    ) -> Found | None:
        """None if it is not to be used, though it is not outdated."""
        manifest = snapshot.manifest
        differing = dependencies.differing(manifest.facts, self.wanted.facts)
        if values := ", ".join(filter(dependencies.is_users_value, differing)):
            if not moved and not like:  # a replica that has been running is no later start
                snapshot.mark_replaced(f"a later start had another value for {values}")
            if like:
                return None
            raise UnusableSnapshotError(f"{values} differed at its capture")
        if self.current or (like and not manifest.is_like(like)):
            return None
        if manifest.is_of_an_earlier_release and not snapshot.why_replaced:
            return None  # it is left for a rollback, and for `prune`
        if mismatch := self._other_machine(manifest, differing):
            # A replica on such a machine may share this directory.
            logger.info("the snapshot %s is not for this replica: %s", snapshot.path, mismatch)
            return None
        if reason := snapshot.why_replaced:
            raise UnusableSnapshotError(reason)
        return await require_fresh(snapshot, dataclasses.replace(self.wanted.where, moved=moved))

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
