"""A replica's private directory, and how other commands find it.

Every running replica has an entry under `$TMPDIR/llm-recover-UID`: the directory itself by
default, or a link to the one that the user chose. Sockets are addressed through that entry,
which keeps their paths under the kernel's limit however long the chosen one is.
"""

import fcntl
import logging
import os
import re
import shutil
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from llm_recover.contract.failures import FailureRecord
from llm_recover.contract.plugin import Endpoint
from llm_recover.errors import UsageError
from llm_recover.gms.fingerprint import fingerprint
from llm_recover.supervisor.state import failure_files

logger = logging.getLogger(__name__)

CONTROL_SOCKET = "control.sock"
_GMS_SOCKET = "gms.sock"
_MAX_TMPDIR_BYTES = 28  # what an engine's longest socket path leaves of the kernel's 107
_SCRATCH = re.compile(r"(e\d+|(criu|images)-\w+|adapters)\.run")


def registry() -> Path:
    """It also holds the copies of pinned inputs, whose paths must outlast a replica."""
    temporary = tempfile.gettempdir()
    if len(os.fsencode(temporary)) > _MAX_TMPDIR_BYTES:
        temporary = "/tmp"
    return Path(temporary) / f"llm-recover-{os.geteuid()}"


def registered() -> list[Path]:
    """The directories of this user's replicas. Some may be stale."""
    return sorted(path.parent for path in registry().glob(f"*/{CONTROL_SOCKET}"))


def _short_name(text: str) -> str:
    return fingerprint({"name": ascii(text)})[:8]


def _make_private(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.lstat()
    except OSError as error:
        raise UsageError(f"cannot create the directory {path}: {error.strerror}") from error
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UsageError(
            f"{path} must be a directory that belongs to you and that nobody else can write"
        )


def _make_and_lock(path: Path) -> int:
    _make_private(path)
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise UsageError(
            f"another replica is using {path}; choose another port or --recover-dir"
        ) from None
    return lock


class RunDir:
    """Locked for as long as it is open, so that two supervisors never share it."""

    def __init__(self, chosen: Path | None, endpoint: Endpoint, has_port: bool = True) -> None:
        _make_private(registry())
        if chosen:
            self.real = chosen.resolve()
            self.path = registry() / _short_name(str(self.real))
        elif endpoint.unix_path or not (has_port and endpoint.port):
            self.real = registry() / _short_name(f"{endpoint} {os.getpid()}")
            self.path = self.real
        else:
            self.real = registry() / str(endpoint.port)
            self.path = self.real
        self._failures = self.real / failure_files.FOLDER
        if not chosen:  # that is temporary
            is_by_port = self.real.name == str(endpoint.port)
            name = self.real.name if is_by_port else _short_name(str(endpoint))
            self._failures = failure_files.default_root() / name
        self._last_served = ""  # the output of the last engine that failed while it served
        self._lock = _make_and_lock(self.real)
        self._turn = threading.Lock()
        self._is_closed = False
        self._sweep()
        if chosen:
            self.path.symlink_to(self.real)
        self.control_socket = self.path / CONTROL_SOCKET
        self.gms_socket = self.path / _GMS_SOCKET
        self.adapters = self.real / "adapters.run"

    def scratch(self, engine: str) -> Path:
        return self.path / f"{engine}.run"

    def keep_record(self, record: FailureRecord) -> None:
        """It blocks."""
        failure_files.write(self._failures, record)

    def keep_failure(self, output: str, engine: str, reason: str, has_served: bool) -> None:
        """A shadow's follows that of the last engine that served, and does not replace it."""
        text = f"{output}{engine} failed: {reason}\n"
        if has_served:
            self._last_served = text
        else:
            text = self._last_served + text
        log = self.real / "last-failure.log"
        try:
            log.touch(mode=0o600)  # an engine that starts may print its keys
            log.write_text(text, errors="replace")
        except OSError as error:
            logger.warning("could not keep the output of %s: %s", engine, error)

    def mend(self) -> None:
        """Make the directory and its entry again, if something has removed them. It blocks."""
        with self._turn:
            if self._is_closed:
                return
            _make_private(registry())
            if not self._is_ours():
                removed = self._lock
                self._lock = _make_and_lock(self.real)
                os.close(removed)
                logger.warning("%s was removed, and has been made again", self.real)
            if not os.path.lexists(self.path):
                self.path.symlink_to(self.real)
                logger.warning("%s was removed, and has been made again", self.path)

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
        if self._is_ours():
            self._sweep()
            if self.real == self.path:
                with suppress(OSError):  # it stays while it holds a log
                    self.real.rmdir()
        os.close(self._lock)

    def _is_ours(self) -> bool:
        try:
            return os.path.samestat(self.real.stat(), os.fstat(self._lock))
        except FileNotFoundError:
            return False

    def _sweep(self) -> None:
        """Remove what is ours, and nothing else: the user may keep files here."""
        if self.path.is_symlink():
            self.path.unlink()
        for entry in self.real.iterdir():
            if _SCRATCH.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name in (CONTROL_SOCKET, _GMS_SOCKET) and entry.is_socket():
                entry.unlink()
