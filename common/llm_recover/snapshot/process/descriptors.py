"""Looks over a process tree's descriptors before a dump."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from llm_recover.errors import SnapshotError
from llm_recover.system import libc, unix

_PIDFD_GETFD = 438  # on every architecture
_DUMPABLE_ANONYMOUS = ("eventfd", "eventpoll", "timerfd", "signalfd", "inotify", "pidfd")
_DUMPABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_GPU_DEVICES = "/dev/nvidia"


def _descriptors(pids: Sequence[int]) -> Iterator[tuple[int, int, str]]:
    """The pid, the number and what /proc calls its target, for each open descriptor."""
    for pid in pids:
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                yield pid, int(entry.name), str(entry.readlink())


def _borrow(pid: int, descriptor: int) -> socket.socket:
    """Another process's socket, under a descriptor of our own."""
    process = os.pidfd_open(pid)
    try:
        copy = libc.call("syscall", _PIDFD_GETFD, process, descriptor, 0)
    except OSError as error:
        message = f"cannot inspect descriptor {descriptor} of pid {pid}"
        raise OSError(error.errno, message) from error
    finally:
        os.close(process)
    return socket.socket(fileno=copy)


def _ends(sock: socket.socket) -> tuple[str, str] | None:
    """The near and the far address. None if it is not connected."""
    try:
        near = sock.getsockname()
        far = sock.getpeername()
    except OSError:
        return None
    return _address(*near[:2]), _address(*far[:2])


def _address(host: str, port: int) -> str:
    """The same for an IPv4 address, whether an IPv4 or an IPv6 socket reports it."""
    return f"{host.removeprefix('::ffff:')} {port}"


def reset_outside_connections(pids: Sequence[int]) -> None:
    """End each connection that leaves the tree. To its owner it looks reset by the peer.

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
                libc.call_unchecked("connect", sock.fileno(), unspecified, len(unspecified))


def require_dumpable(pids: Sequence[int], gpus_released: bool) -> None:
    """Raise, naming each descriptor that would stop a dump or break a restore."""
    found = []
    for pid, descriptor, target in _descriptors(pids):
        if target.startswith(_GPU_DEVICES) and not gpus_released:
            continue  # the CUDA checkpoint will close it
        if obstacle := _obstacle(pid, descriptor, target, pids):
            program = Path(f"/proc/{pid}/comm").read_text().strip()
            found.append(f"descriptor {descriptor} of pid {pid} ({program}) is {obstacle}")
    if found:
        raise SnapshotError("; ".join(found) + ", which a snapshot cannot hold")


def _obstacle(pid: int, descriptor: int, target: str, tree: Sequence[int]) -> str | None:
    if target.startswith("anon_inode:"):
        return None if any(kind in target for kind in _DUMPABLE_ANONYMOUS) else target
    if target.startswith("socket:"):
        with _borrow(pid, descriptor) as sock:
            if sock.family == socket.AF_UNIX and _has_live_peer_outside(sock, tree):
                return f"a connection to {sock.getpeername()!r}, outside the engine"
        return None
    opened = Path(f"/proc/{pid}/fd/{descriptor}")
    if target not in _DUMPABLE_DEVICES and (opened.is_char_device() or opened.is_block_device()):
        return f"the device {target}"
    return None


def _has_live_peer_outside(sock: socket.socket, tree: Sequence[int]) -> bool:
    peer = unix.peer_of(sock).pid
    return peer not in (0, *tree) and Path(f"/proc/{peer}").exists()
