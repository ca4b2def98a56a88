"""An engine's folder of sockets and metrics, which outlasts a cleaner of temporary files.

A socket's file cannot be made again from outside. But while we hold it open it stays within reach
through /proc, and a link to there can take its place.
"""

import os
import shutil
import stat
import threading
from contextlib import suppress
from pathlib import Path

from llm_recover.system.wire import close_all


class Scratch:
    def __init__(self, http_socket: Path) -> None:
        self._http_socket = http_socket
        self._folder = http_socket.parent
        self._held: dict[str, int] = {}  # descriptors, by name
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def http_socket(self) -> Path:
        """A path that no removal breaks, not even until the next `mend`."""
        name = self._http_socket.name
        return self._through_proc(name) if name in self._held else self._http_socket

    def hold_http_socket(self) -> None:
        with self._lock, suppress(OSError):  # `mend` tries again
            self._hold(self._http_socket.name)

    def mend(self) -> None:
        """Hold what is new, and put back what a cleaner has taken. It blocks."""
        with self._lock:
            if self._is_closed:
                return
            is_folder_gone = not self._folder.exists()
            self._folder.mkdir(mode=0o700, exist_ok=True)
            present = {path.name for path in self._folder.iterdir()}
            missing = self._held.keys() - present
            # An engine may remove its other files, but never this one.
            was_cleaned = is_folder_gone or self._http_socket.name in missing
            for name in missing:
                if was_cleaned:
                    (self._folder / name).symlink_to(self._through_proc(name))
                else:
                    os.close(self._held.pop(name))
            for name in present:
                self._hold(name)

    def close(self) -> None:
        """Removes the folder. It blocks."""
        with self._lock:
            self._is_closed = True
            close_all(list(self._held.values()))
            self._held = {}
        shutil.rmtree(self._folder, ignore_errors=True)

    def _through_proc(self, name: str) -> Path:
        return Path(f"/proc/{os.getpid()}/fd/{self._held[name]}")

    def _hold(self, name: str) -> None:
        path = self._folder / name
        with suppress(FileNotFoundError):
            status = path.lstat()
            if self._is_closed or stat.S_IFMT(status.st_mode) not in (stat.S_IFSOCK, stat.S_IFREG):
                return
            if name not in self._held:
                self._held[name] = os.open(path, os.O_PATH)
            elif not os.path.samestat(status, os.fstat(self._held[name])):
                # Under the old number, since the gateway may have its path.
                replacement = os.open(path, os.O_PATH)
                os.dup2(replacement, self._held[name], inheritable=False)
                os.close(replacement)
