"""Frees a snapshot from the mount points of its capture, and gives a clone those of the present.

CRIU restores only if each mount point that it has recorded exists, and a container's come and go.
So it records just those in which the engine has a file open, and a clone gets the others later.
"""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from llm_recover.system import libc

logger = logging.getLogger(__name__)

# An engine has its own of these.
_OWN = ("/proc", "/dev/shm")
_MAPPED = re.compile(r"^(?:\S+ +){5}(/.*)$", re.MULTILINE)
_ESCAPED = re.compile(rb"\\([0-7]{3})")
# These system calls have one number on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_AT_FDCWD = -100
_COPY_WITH_SUBMOUNTS = 0x1 | 0x8000 | 0x800 | os.O_CLOEXEC  # and without an automount
_FROM_DESCRIPTOR = 0x4
_CLONE_FS = 0x200
_CLONE_NEWNS = 0x20000


def mount_points(pid: int) -> set[Path]:
    lines = Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()
    names = (_ESCAPED.sub(lambda m: bytes([int(m[1], 8)]), line.split()[4]) for line in lines)
    return {Path(os.fsdecode(name)) for name in names}


def working_directories(pids: Sequence[int]) -> set[Path]:
    return {Path(f"/proc/{pid}/cwd").readlink() for pid in pids}


def in_use(pids: Sequence[int]) -> set[Path]:
    """The mount points at or above the files that the processes have open or mapped."""
    files = {*map(Path, _OWN), *working_directories(pids)}
    for pid in pids:
        maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        files.update(map(Path, set(_MAPPED.findall(maps))))
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                files.add(descriptor.readlink())
    return mount_points(pids[0]) & {above for file in files for above in (file, *file.parents)}


def unused(pids: Sequence[int]) -> list[Path]:
    return sorted(mount_points(pids[0]) - in_use(pids))


def folders_needed(pids: Sequence[int]) -> list[str]:
    """Those that must exist at a restore, if only as empty ones."""
    needed = in_use(pids) | working_directories(pids)
    return sorted(str(path) for path in needed if path.is_dir() and not _is_own(path))


def make_missing(folders: Iterable[str]) -> None:
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)


def bring_in(clone: int) -> None:
    """Our mounts that it lacks. This leaves the calling thread in the clone's namespace."""
    lacking = {
        path for path in mount_points(os.getpid()) - mount_points(clone) if not _is_own(path)
    }
    with ExitStack() as opened:
        namespace = os.open(f"/proc/{clone}/ns/mnt", os.O_RDONLY)
        opened.callback(os.close, namespace)
        copies = {}
        for path in (path for path in lacking if lacking.isdisjoint(path.parents)):
            try:
                name = os.fsencode(path)
                copies[name] = libc.call(
                    "syscall", _OPEN_TREE, _AT_FDCWD, name, _COPY_WITH_SUBMOUNTS
                )
                opened.callback(os.close, copies[name])
            except OSError as error:
                _note_hidden(path, error)
        libc.call("unshare", _CLONE_FS)
        libc.call("setns", namespace, _CLONE_NEWNS)
        for name, copy in copies.items():
            try:
                libc.call("syscall", _MOVE_MOUNT, copy, b"", _AT_FDCWD, name, _FROM_DESCRIPTOR)
            except OSError as error:
                _note_hidden(Path(os.fsdecode(name)), error)


def _note_hidden(path: Path, error: OSError) -> None:
    logger.warning("a clone does not see what is mounted at %s: %s", path, error.strerror)


def _is_own(path: Path) -> bool:
    return any(map(path.is_relative_to, _OWN))
