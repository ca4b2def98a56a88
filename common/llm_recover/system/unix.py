"""Unix sockets that only their owner may use, at paths of any length."""

import os
import resource
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from llm_recover.errors import UsageError

MAX_PATH_BYTES = 107
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    pid: int  # as this process's PID namespace sees it
    uid: int

    @property
    def trusted(self) -> bool:
        return self.uid in (0, os.geteuid())


def peer_of(sock: socket.socket) -> Peer:
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return Peer(pid, uid)


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """A name for `path` that is short enough for a socket's address."""
    if len(os.fsencode(path)) <= MAX_PATH_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def connect(path: Path, timeout: float | None) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        with _address(path) as address:
            sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def bind(path: Path) -> socket.socket:
    """Bind `path`, replacing the socket of a server that died, but no other file."""
    if path.exists():
        if not path.is_socket():
            raise UsageError(f"{path} exists and is not a socket")
        try:
            connect(path, timeout=5).close()
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise UsageError(f"another server is already listening on {path}")
    sock = socket.socket(socket.AF_UNIX)
    try:
        with _address(path) as address:
            sock.bind(address)
    except OSError as error:
        sock.close()
        raise UsageError(f"cannot listen on {path}: {error.strerror or error}") from error
    return sock


def listen_privately(path: Path) -> socket.socket:
    sock = bind(path)
    path.chmod(0o600)  # before listen(), so that nobody connects in between
    sock.listen(socket.SOMAXCONN)
    sock.setblocking(False)
    return sock


def raise_descriptor_limit() -> None:
    """Every allocation and every connection is a descriptor; the usual 1024 are too few."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
