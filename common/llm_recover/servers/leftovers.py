"""What this process's servers have left behind. Other programs' things never count."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from llm_recover.supervisor.orphans import adopt_orphans
from llm_recover.system.console import printable

_SHARED_MEMORY = Path("/dev/shm")
_GRACE_SECONDS = 10  # for a resource tracker, which cleans up after the others


class Leftovers:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        adopt_orphans()  # so that whatever survives its parent is found among our children
        # These are no servers of ours. A shell's `>(tee log)` makes such a child.
        self._older_children = psutil.Process().children()
        self._older_files = set(_shared_files())  # by inode, as are the next
        self._used_files: set[int] = set()

    def note_files(self) -> None:
        """Call it before a kill: only a living process shows which files are its own."""
        for process in self._processes():
            with suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
                # By inode, since a semaphore is mapped under another name than it keeps.
                inodes = (line.split()[4] for line in maps if f" {_SHARED_MEMORY}/" in line)
                self._used_files.update(map(int, inodes))

    def sweep(self) -> list[str]:
        """Once the servers have ended: remove all that is left, and say what it was."""
        _, survivors = psutil.wait_procs(self._processes(), _GRACE_SECONDS)
        self.note_files()
        found = []
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                found.append(f"process {process.pid} ({printable(process.name())})")
                process.kill()
        psutil.wait_procs(survivors, _GRACE_SECONDS)
        ours = self._used_files - self._older_files
        files = [path for inode, path in _shared_files().items() if inode in ours]
        files += [path for path in self._scratch.rglob("*") if path.is_socket()]
        for path in files:
            path.unlink(missing_ok=True)
        return found + [printable(path) for path in files]

    def _processes(self) -> list[psutil.Process]:
        found = []
        for child in psutil.Process().children():
            if child not in self._older_children:
                with suppress(psutil.NoSuchProcess):
                    found += [child, *child.children(recursive=True)]
        return found


def _shared_files() -> dict[int, Path]:
    with os.scandir(_SHARED_MEMORY) as entries:
        return {entry.inode(): Path(entry.path) for entry in entries}
