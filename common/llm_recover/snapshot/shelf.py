"""A replica's view of the snapshot directory: the one that it uses, and those it will replace."""

import logging
from collections.abc import Mapping
from pathlib import Path

from llm_recover.errors import DeviceError, UnusableSnapshotError
from llm_recover.snapshot import cuda, dependencies
from llm_recover.snapshot.manifest import Manifest
from llm_recover.snapshot.store import Draft, Snapshot, Store

logger = logging.getLogger(__name__)


def require_fresh(snapshot: Snapshot) -> None:
    """All that can be checked without knowing a replica, short of reading the data."""
    snapshot.verify_indexes()
    dependencies.require_same_weights(snapshot.manifest.plans)
    dependencies.require_unchanged(snapshot.manifest.model_files)
    dependencies.require_unchanged(snapshot.manifest.images.files)


class Shelf:
    def __init__(self, store: Store, key: str, facts: Mapping[str, str], gpus: cuda.Gpus) -> None:
        self._store, self._key = store, key
        self.facts, self.gpus = dict(facts), gpus
        self.current: Snapshot | None = None
        self._outdated: list[Path] = []

    def choose(self) -> None:
        """Take the newest snapshot that fits, and say why each newer one does not."""
        for path in self._store.paths(self._key):
            try:
                self.current = Snapshot(path)
                if mismatch := self._mismatch(self.current.manifest):
                    # It stays, for replicas on other machines.
                    logger.info("the snapshot %s is not for this replica: %s", path, mismatch)
                    self.close()
                    continue
                require_fresh(self.current)
                return
            except UnusableSnapshotError as error:
                self._reject(path, str(error))
        logger.info("%s has no usable snapshot of this command", self._store.directory)

    def reject(self, reason: str) -> None:
        if self.current:
            self._reject(self.current.path, reason)

    def draft(self) -> Draft:
        self._store.remove_unfinished()
        return Draft(self._store.directory)

    def publish(self, draft: Draft, manifest: Manifest) -> None:
        self.current = draft.publish(self._key, manifest)
        while self._outdated:
            self._store.remove(self._outdated.pop())

    def close(self) -> None:
        if self.current:
            self.current.close()
            self.current = None

    def _reject(self, path: Path, reason: str) -> None:
        logger.warning("the snapshot %s will be replaced: %s", path, reason)
        self._outdated.append(path)
        self.close()

    def _mismatch(self, manifest: Manifest) -> str | None:
        try:
            cuda.device_map(manifest.gpus, self.gpus)
        except DeviceError as error:
            return str(error)
        return dependencies.difference(manifest.facts, self.facts)
