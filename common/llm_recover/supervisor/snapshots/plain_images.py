"""A replica's private, unpacked copy of its snapshot's images.

CRIU fills all processes at once from files, but one after another from a stream. Unpacking to a
disk takes longer than that saves, so it is done once, while nothing waits for it. A restore that
comes before that unpacks into memory, if there is plenty.
"""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import psutil

from llm_recover.errors import RecoverError, SnapshotError, UnusableSnapshotError
from llm_recover.gms.fingerprint import files_identity
from llm_recover.snapshot.process import helper
from llm_recover.snapshot.store import Snapshot
from llm_recover.system import host_memory, scarcity, tasks, tmpfs
from llm_recover.system.processes import Child
from llm_recover.system.units import format_bytes

logger = logging.getLogger(__name__)

_ROOM_FACTOR = 2  # so that it never takes the last of the disk, or of the memory
_PLENTY_FACTOR = 4  # the copy in memory and the clone, twice over


class PlainImages:
    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._directory: Path | None = None  # once it is whole
        self._identity = ""
        self._unpacking: asyncio.Task[None] | None = None
        self._removals: set[asyncio.Task[None]] = set()

    def begin(self, snapshot: Snapshot, on_damage: Callable[[str], None]) -> None:
        """Unless there is a copy, or one is on its way."""
        if self._directory is None and (self._unpacking is None or self._unpacking.done()):
            self._unpacking = tasks.spawn(self._unpack(snapshot, on_damage))

    async def whole(self) -> Path | None:
        """The copy, if there is one and nothing has written to it since it was checked."""
        directory = self._directory
        if directory and await asyncio.to_thread(_identity_of, directory) != self._identity:
            self.drop("it has been changed or removed")
        return self._directory if self._directory == directory else None

    def drop(self, reason: str | None = None) -> None:
        if self._unpacking:
            self._unpacking.cancel()
            self._note_removal(self._unpacking)
            self._unpacking = None
        if directory := self._directory:
            if reason:
                logger.warning("the unpacked snapshot in %s is given up: %s", directory, reason)
            self._directory = None
            self._remove(directory)

    async def close(self) -> None:
        self.drop()
        while self._removals:
            await asyncio.wait(self._removals)

    async def _unpack(self, snapshot: Snapshot, on_damage: Callable[[str], None]) -> None:
        images = snapshot.manifest.images.archive
        directory = None
        try:
            await asyncio.to_thread(_require_room, self._parent, images.size)
            directory = Path(tempfile.mkdtemp(".run", "images-", self._parent))
            await _unpack_to(directory, snapshot, "idle")
            self._identity = await asyncio.to_thread(_identity_of, directory)
            self._directory = directory
            logger.info("unpacked the snapshot's %s to %s", format_bytes(images.size), directory)
        except UnusableSnapshotError as error:
            asyncio.get_running_loop().call_soon(on_damage, str(error))
        except (RecoverError, OSError) as error:
            logger.warning("restores are slower, as the snapshot was not unpacked: %s", error)
        finally:
            if directory and directory != self._directory:
                self._remove(directory)

    def _remove(self, directory: Path) -> None:
        self._note_removal(tasks.spawn(asyncio.to_thread(scarcity.remove_tree, directory)))

    def _note_removal(self, task: asyncio.Task[None]) -> None:
        self._removals.add(task)
        task.add_done_callback(self._removals.discard)


@asynccontextmanager
async def in_memory(snapshot: Snapshot) -> AsyncIterator[Path | None]:
    """A copy for one restore, or None if the stream must do."""
    size = snapshot.manifest.images.archive.size
    with ExitStack() as held:
        directory = None
        with suppress(OSError):
            if await asyncio.to_thread(host_memory.available_bytes) > _PLENTY_FACTOR * size:
                directory = held.enter_context(tmpfs.private_folder())
        if directory:
            await _unpack_to(directory, snapshot, "urgent")
        else:
            logger.info("there is too little memory to unpack the snapshot for this restore")
        yield directory


async def _unpack_to(directory: Path, snapshot: Snapshot, priority: str) -> None:
    checksum = snapshot.manifest.images.archive.index_checksum
    command = helper.command("unpack", snapshot.opened / "images", checksum, directory, priority)
    unpacker = await scarcity.retry_call(Child, command)
    try:
        if status := await unpacker.wait():
            raise helper.failure(status, unpacker.lines)
    finally:
        await unpacker.close()


def _identity_of(directory: Path) -> str:
    with suppress(OSError):
        return files_identity(sorted(directory.iterdir()))
    return "gone"


def _require_room(directory: Path, size: int) -> None:
    room = shutil.disk_usage(directory).free
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.is_relative_to(m.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype == "tmpfs":
        room = min(room, host_memory.available_bytes())
    if room < _ROOM_FACTOR * size:
        raise SnapshotError(
            f"it wants {format_bytes(_ROOM_FACTOR * size)} free in {directory}, which has "
            f"{format_bytes(room)}; --recover-dir chooses another place"
        )
