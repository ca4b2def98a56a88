"""The folders that hold pinned copies.

A clone remembers its folders' paths, so replicas that start from one snapshot share them. Each
holds a shared lock, and the last to leave removes the folder. The lock also keeps systemd's cleaner
of temporary files away. What other cleaners remove, `mend_all` puts back.
"""

import fcntl
import os
import secrets
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from llm_recover.contract.pins import FOLDER_PREFIX, PinnedLink
from llm_recover.errors import RecoverError
from llm_recover.inputs.kept_files import KeptFiles, draft_of
from llm_recover.system.units import MIB

_ATTEMPTS = 10

_open_folders: set["Folder"] = set()


class Folder:
    """A folder for copies, made if it is missing. Nobody removes it before `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = _make_and_lock(path)
        self._kept = KeptFiles(path)
        self._turn = threading.Lock()
        _open_folders.add(self)

    @classmethod
    def new(cls, parent: Path) -> "Folder":
        # Digits only, since engines look for words such as "8b" in a model's path.
        return cls(parent / f"{FOLDER_PREFIX}{secrets.randbits(48)}")

    @classmethod
    def around(cls, pinned_path: str, parent: Path) -> "Folder":
        """The folder in `parent` that holds `pinned_path`."""
        return cls(parent / Path(pinned_path).relative_to(parent).parts[0])

    def mend(self) -> None:
        """Put back the files that it had at an earlier call, and keep the new ones. It blocks."""
        with self._turn:
            if self not in _open_folders:
                return
            if os.fstat(self._lock).st_nlink == 0:
                self.path.parent.mkdir(mode=0o700, exist_ok=True)
                removed = self._lock
                self._lock = _make_and_lock(self.path)
                os.close(removed)
            self._kept.put_back()
            self._kept.keep_new()

    def close(self) -> None:
        with self._turn:
            _open_folders.remove(self)
            self._kept.close()
            os.close(self._lock)
        _remove_unless_locked(self.path)


def mend_all() -> None:
    for folder in list(_open_folders):
        folder.mend()


def remove_abandoned(parent: Path) -> None:
    """Remove the folders that killed replicas have left."""
    for path in parent.glob(f"{FOLDER_PREFIX}*"):
        _remove_unless_locked(path)


def copy(source: Path, target: Path, expected_digest: str | None = None) -> str:
    """Returns the digest of what it wrote. Nobody sees half a copy, or an unexpected one."""
    draft = draft_of(target)
    hasher = xxhash.xxh3_128()
    with source.open("rb") as reading, draft.open("xb") as writing:
        while chunk := reading.read(MIB):
            hasher.update(chunk)
            writing.write(chunk)
    if expected_digest not in (None, hasher.hexdigest()):
        draft.unlink()
        raise RecoverError(f"{source} has changed")
    draft.replace(target)
    return hasher.hexdigest()


def link(links: Mapping[str, PinnedLink], folder: Path) -> None:
    for name, linked in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(linked.target)


def _make_and_lock(path: Path) -> int:
    for _ in range(_ATTEMPTS):  # another replica may be removing it
        path.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock).st_nlink > 0:  # it was not removed while we waited
                return lock
            os.close(lock)
    raise RecoverError(f"something keeps removing {path}")


def _remove_unless_locked(path: Path) -> None:
    with suppress(OSError):  # gone or in use; or we lack a descriptor, and it is left for later
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
        finally:
            os.close(lock)
