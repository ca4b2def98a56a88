"""Looks over a process tree's descriptors before a dump."""

import ctypes
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from llm_recover.errors import SnapshotError
from llm_recover.system import unix

_PIDFD_GETFD = 438  # on every architecture
_DUMPABLE_ANONYMOUS = ("eventfd", "eventpoll", "timerfd", "signalfd", "inotify", "pidfd")
_DUMPABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_GPU_DEVICES = "/dev/nvidia"

_libc = ctypes.CDLL(None, use_errno=True)


def _descriptors(pids: Sequence[int]) -> Iterator[tuple[int, int, str]]:
    for pid in pids:
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                yield pid, int(entry.name), str(entry.readlink())


def _borrow(pid: int, descriptor: int) -> socket.socket:
    process = os.pidfd_open(pid)
    try:
        copy = _libc.syscall(_PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    if copy < 0:
        raise OSError(ctypes.get_errno(), f"cannot inspect descriptor {descriptor} of pid {pid}")
    return socket.socket(fileno=copy)


def _ends(sock: socket.socket) -> tuple[str, str] | None:
    try:
        ends = sock.getsockname(), sock.getpeername()
    except OSError:
        return None
    near, far = (f"{host.removeprefix('::ffff:')} {port}" for host, port, *_ in ends)
    return near, far


def reset_outside_connections(pids: Sequence[int]) -> None:
    """To the library that owns it, a connection that leaves the tree then looks reset by its peer.

    Libraries keep idle connections to model hubs and trace collectors, and reconnect when needed.
    """
    with ExitStack() as borrowed:
        sockets = [
            borrowed.enter_context(_borrow(pid, descriptor))
            for pid, descriptor, target in _descriptors(pids)
            if target.startswith("socket:")
        ]
        internet = [sock for sock in sockets if sock.family in (socket.AF_INET, socket.AF_INET6)]
        connections = [(sock, ends) for sock in internet if (ends := _ends(sock))]
        inside = {ends for _, ends in connections}
        unspecified = bytes(16)  # connecting to AF_UNSPEC dissolves a connection
        for sock, (near, far) in connections:
            if (far, near) not in inside:
                _libc.connect(sock.fileno(), unspecified, len(unspecified))


def require_dumpable(pids: Sequence[int], gpus_released: bool) -> None:
    """Raise, naming each descriptor that would stop a dump or break a restore."""
    found = [
        f"descriptor {descriptor} of pid {pid} ({Path(f'/proc/{pid}/comm').read_text().strip()}) "
        f"is {obstacle}"
        for pid, descriptor, target in _descriptors(pids)
        if (gpus_released or not target.startswith(_GPU_DEVICES))
        and (obstacle := _obstacle(pid, descriptor, target, pids))
    ]
    if found:
        raise SnapshotError("; ".join(found) + ", which a snapshot cannot hold")


def _obstacle(pid: int, descriptor: int, target: str, tree: Sequence[int]) -> str | None:
    if target.startswith("anon_inode:"):
        return None if any(kind in target for kind in _DUMPABLE_ANONYMOUS) else target
    if target.startswith("socket:"):
        with _borrow(pid, descriptor) as sock:
            if sock.family == socket.AF_UNIX and _has_living_stranger_as_peer(sock, tree):
                return f"a connection to {sock.getpeername()!r}, outside the engine"
        return None
    opened = Path(f"/proc/{pid}/fd/{descriptor}")
    if target not in _DUMPABLE_DEVICES and (opened.is_char_device() or opened.is_block_device()):
        return f"the device {target}"
    return None


def _has_living_stranger_as_peer(sock: socket.socket, tree: Sequence[int]) -> bool:
    peer = unix.peer_of(sock).pid
    return peer not in (0, *tree) and Path(f"/proc/{peer}").exists()
