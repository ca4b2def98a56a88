"""A directory of snapshots, which replicas may share.

A snapshot is written under a hidden name and renamed when it is whole. Whoever writes or uses one
holds a shared lock on it, so that nobody removes it meanwhile.
"""

import asyncio
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from llm_recover.archive.files import ArchiveReader, write_private
from llm_recover.errors import UnusableSnapshotError, UsageError
from llm_recover.snapshot import manifest
from llm_recover.snapshot.manifest import Manifest

_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")
_UNFINISHED = re.compile(r"\.unfinished-[0-9a-f]{8}")
_MANIFEST = "manifest.json"
_LOCK = "lock"
_REPLACED = "replaced"
_KEPT = "kept"
_SAME_FILES = "same-files"
_TURN_SECONDS = 120
_TURN_POLL_SECONDS = 0.1


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def last_used(path: Path) -> float:
    """When a replica last took the snapshot or let go of it."""
    with suppress(FileNotFoundError):
        return (path / _LOCK).stat().st_mtime
    return 0


class Snapshot:
    """Open and locked until `close`. Raises `UnusableSnapshotError` if it cannot be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptors: list[int] = []
        try:
            directory = self._keep_open(path, os.O_RDONLY | os.O_DIRECTORY)
            if not _is_private(os.fstat(directory)):
                raise UnusableSnapshotError("somebody else can write it")
            # The directory that we checked, even if somebody can rename its parents.
            self.opened = Path(f"/proc/{os.getpid()}/fd/{directory}")
            lock = self._keep_open(self.opened / _LOCK, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self.manifest = manifest.decode((self.opened / _MANIFEST).read_bytes())
        except (OSError, UnusableSnapshotError) as error:
            self.close()
            raise UnusableSnapshotError(str(error)) from error

    @property
    def why_replaced(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self.opened / _REPLACED).read_text()
        return None

    def mark_replaced(self, reason: str) -> None:
        """The mark is a file, so that later starts and `prune` see it too."""
        with suppress(FileExistsError):
            write_private(self.opened / _REPLACED, reason.encode())

    @property
    def is_kept(self) -> bool:
        return (self.opened / _KEPT).exists()

    def keep(self) -> None:
        """The store's default limit then spares it."""
        (self.opened / _KEPT).touch(mode=0o600)

    def note_use(self) -> None:
        with suppress(OSError):  # the store may be read-only
            os.utime(self.opened / _LOCK)

    @property
    def same_files(self) -> Path:
        """Where to note the files that were read and found to be copies of those it recorded."""
        return self.opened / _SAME_FILES

    def verify_indexes(self) -> None:
        """Quick, since it reads no data. It also finds every truncated data file."""
        for name, summary in self.manifest.archives.items():
            ArchiveReader(self.opened / name, summary.index_checksum).close()

    def verify(self, advance: Callable[[int], object]) -> None:
        """Check every byte. `advance` gets the size of each piece that has passed."""
        for name, summary in self.manifest.archives.items():
            with closing(ArchiveReader(self.opened / name, summary.index_checksum)) as reader:
                for stream in reader.index:
                    for piece in reader.read(stream):
                        advance(len(piece))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _keep_open(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, flags)
        self._descriptors.append(descriptor)
        return descriptor


class Draft:
    """A snapshot that is being written. `close` removes it unless it was published."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / f".unfinished-{secrets.token_hex(4)}"
        self.path.mkdir(mode=0o700)
        self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def publish(self, key: str, described: Manifest) -> Snapshot:
        write_private(self.path / _MANIFEST, manifest.encode(described))
        _sync(self.path)
        published = self.path.rename(self.path.with_name(f"{key}-{secrets.token_hex(4)}"))
        _sync(published.parent)
        return Snapshot(published)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


class SnapshotStore:
    def __init__(self, directory: Path, create: bool) -> None:
        self.directory = directory
        try:
            if create:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            raise UsageError(f"cannot keep snapshots in {directory}: {error.strerror}") from error
        if not _is_private(directory.stat()):
            raise UsageError(
                f"{directory} must belong to you, and nobody else may be able to write it: "
                "a snapshot runs as code. Try `chmod go-w`, or name a new directory inside it"
            )

    def paths(self, prefix: str = "") -> list[Path]:
        """Newest first."""
        dated = []
        for path in self.directory.iterdir():
            if _NAME.fullmatch(path.name) and path.name.startswith(prefix):
                with suppress(FileNotFoundError):
                    dated.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(dated, reverse=True)]

    @asynccontextmanager
    async def turn_to_publish(self) -> AsyncIterator[None]:
        """A replica that is stuck in its turn delays the others, but does not stop them."""
        directory = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for _ in range(round(_TURN_SECONDS / _TURN_POLL_SECONDS)):
                with suppress(BlockingIOError):
                    fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await asyncio.sleep(_TURN_POLL_SECONDS)
            yield
        finally:
            os.close(directory)

    def remove_unfinished(self) -> list[Path]:
        """Returns the drafts that it has removed: those that nobody is writing."""
        removed = []
        for path in list(self.directory.iterdir()):
            if _UNFINISHED.fullmatch(path.name) and self.remove(path):
                removed.append(path)
        return removed

    def remove(self, path: Path) -> bool:
        """False if it is in use, or gone."""
        try:
            lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Hidden first, so that nobody opens a snapshot that is half removed.
            hidden = path.rename(path.with_name(f".unfinished-{secrets.token_hex(4)}"))
        except (BlockingIOError, FileNotFoundError):
            return False
        finally:
            os.close(lock)
        shutil.rmtree(hidden, ignore_errors=True)
        return True
