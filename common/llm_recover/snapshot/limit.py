"""Holds the store to its size, by dropping the snapshots that were used least recently."""

import logging
import shutil
from contextlib import closing, suppress
from pathlib import Path

from llm_recover.errors import UnusableSnapshotError
from llm_recover.snapshot.store import Snapshot, SnapshotStore, last_used
from llm_recover.system.units import format_bytes

logger = logging.getLogger(__name__)

_DEFAULT_SHARE_OF_DISK = 0.5


def enforce(store: SnapshotStore, chosen_limit: int | None) -> None:
    """It blocks. Under the default limit it drops only what replicas have taken by themselves."""
    disk_bytes = shutil.disk_usage(store.directory).total
    limit = chosen_limit or int(_DEFAULT_SHARE_OF_DISK * disk_bytes)
    sizes = {path: _size_of(path) for path in store.paths()}
    total = sum(sizes.values())
    for path in sorted(sizes, key=last_used):
        if total <= limit:
            return
        if (chosen_limit or _was_taken_automatically(path)) and store.remove(path):
            total -= sizes[path]
            logger.info("dropped the snapshot %s, which was used least recently", path)
    if total > limit:
        logger.warning(
            "%s holds %s, over its limit of %s, in snapshots that are in use or are to be kept",
            store.directory,
            format_bytes(total),
            format_bytes(limit),
        )


def _size_of(path: Path) -> int:
    with suppress(FileNotFoundError):  # another replica has dropped it
        return sum(file.stat().st_size for file in path.iterdir())
    return 0


def _was_taken_automatically(path: Path) -> bool:
    with suppress(UnusableSnapshotError), closing(Snapshot(path)) as snapshot:
        return not (snapshot.is_kept or snapshot.manifest.is_of_an_earlier_release)
    return False  # a later release may have written it
