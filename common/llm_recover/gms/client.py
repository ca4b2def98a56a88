"""The blocking GMS client."""

import os
import select
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from llm_recover.errors import GmsError, OutOfMemoryError, ProtocolError
from llm_recover.gms import protocol
from llm_recover.gms.protocol import SetInfo, SetKey, Want
from llm_recover.system import unix
from llm_recover.system.wire import MAX_DESCRIPTORS, Channel, Message, close_all

# Generous, because a server's first allocation on a GPU initialises the driver.
_REPLY_TIMEOUT_SECONDS = 120

_Expected = TypeVar("_Expected", bound=Message)


class _Connection:
    def __init__(self, path: Path, timeout: float = _REPLY_TIMEOUT_SECONDS) -> None:
        self._path = path
        self._timeout = timeout
        try:
            self.channel = Channel(unix.connect(path, timeout), protocol.CLIENT)
        except OSError as error:
            raise GmsError(f"cannot reach GMS at {path}: {error.strerror or error}") from error
        # The server supplies the weights that we serve, so it must be ours or root's.
        server = unix.peer_of(self.channel.socket)
        if not server.trusted and os.geteuid() != 0:
            self.close()
            raise GmsError(f"the GMS at {path} belongs to another user (uid {server.uid})")
        self.server_pid = server.pid

    def call(
        self,
        request: Message,
        expected: type[_Expected],
        wait: float = 0,
        descriptors: Sequence[int] = (),
    ) -> _Expected:
        """`wait` is how long the server may hold the request back before it replies."""
        try:
            self.channel.socket.settimeout(wait + self._timeout)
            with suppress(BrokenPipeError):  # a server that hung up on us has left its reason
                self.channel.send(request, descriptors)
            reply = self.channel.receive_within(wait + self._timeout)
        except (OSError, ProtocolError) as error:
            raise GmsError(f"lost the GMS at {self._path}: {error}") from error
        if isinstance(reply, protocol.Refused):
            if reply.code == "out_of_memory":
                raise OutOfMemoryError(reply.reason)
            raise GmsError(reply.reason)
        if not isinstance(reply, expected):
            raise GmsError(f"GMS answered {type(request).__name__} with {type(reply).__name__}")
        return reply

    def close(self) -> None:
        self.channel.close()


class Lease:
    """Access to one allocation set. It lasts as long as the connection: `close`, or death."""

    def __init__(
        self,
        path: Path,
        key: SetKey,
        want: Want,
        timeout: float,
        label: str = "",
        *,
        unlisted: bool = False,
        reply_timeout: float = _REPLY_TIMEOUT_SECONDS,
    ) -> None:
        self._connection = _Connection(path, reply_timeout)
        try:
            label = label[-protocol.MAX_LABEL_LENGTH :]
            request = protocol.Acquire(key, want, timeout, label, unlisted)
            granted = self._connection.call(request, protocol.Granted, wait=timeout)
        except BaseException:
            self.close()
            raise
        self.key = key
        self.writable = granted.writable
        self.sizes = granted.sizes
        self.manifest = granted.manifest

    @property
    def is_lost(self) -> bool:
        """A server never speaks unasked, so anything to read is its hang-up."""
        poller = select.poll()
        poller.register(self._connection.channel.socket, select.POLLIN)
        return bool(poller.poll(0))

    @property
    def layout(self) -> str:
        """Equal for two sets that have every tensor in the same place."""
        return xxhash.xxh3_128_hexdigest(str(sorted(self.sizes.items())).encode() + self.manifest)

    def allocate(
        self, size: int, wanted_id: int | None = None, memory: int | None = None
    ) -> tuple[int, int]:
        """A new allocation's id and descriptor. The caller closes the descriptor.

        `memory` is the descriptor of pages that exist already.
        """
        request = protocol.Allocate(size, wanted_id)
        given = [] if memory is None else [memory]
        allocation = self._connection.call(request, protocol.Allocated, descriptors=given)
        (descriptor,) = self._connection.channel.take_descriptors()
        self.sizes[allocation.id] = size
        return allocation.id, descriptor

    def free(self, allocation: int) -> None:
        self._connection.call(protocol.Free(allocation), protocol.Done)
        del self.sizes[allocation]

    def commit(self, manifest: bytes) -> None:
        """Publish the set. This lease becomes a read lease."""
        self._connection.call(protocol.Commit(manifest), protocol.Done)
        self.writable = False
        self.manifest = manifest

    def condemn(self) -> None:
        """Report the set as corrupt, so that GMS gives it to nobody else."""
        self._connection.call(protocol.Condemn(), protocol.Done)

    def descriptor_of(self, allocation: int) -> int:
        """The caller closes it."""
        self._connection.call(protocol.Export([allocation]), protocol.Done)
        (descriptor,) = self._connection.channel.take_descriptors()
        return descriptor

    def descriptors(self) -> Generator[tuple[int, int], None, None]:
        """Every allocation's id and descriptor. Each is open only until the next is taken."""
        ids = list(self.sizes)
        for start in range(0, len(ids), MAX_DESCRIPTORS):
            batch = ids[start : start + MAX_DESCRIPTORS]
            self._connection.call(protocol.Export(batch), protocol.Done)
            descriptors = self._connection.channel.take_descriptors()
            try:
                yield from zip(batch, descriptors, strict=True)
            finally:
                close_all(descriptors)

    def close(self) -> None:
        self._connection.close()


def server_pid(path: Path, timeout: float = _REPLY_TIMEOUT_SECONDS) -> int:
    with closing(_Connection(path, timeout)) as connection:
        connection.call(protocol.ListSets(), protocol.Sets)  # proves that it speaks our version
        return connection.server_pid


def server_for(paths: Iterable[Path], device: str, timeout: float = _REPLY_TIMEOUT_SECONDS) -> Path:
    """The first of these servers that is not confined to another device."""
    for path in paths:
        with closing(_Connection(path, timeout)) as connection:
            if connection.call(protocol.ListSets(), protocol.Sets).only_device in (None, device):
                return path
    raise GmsError(f"none of the GMS servers in --recover-gms-socket serves {device}")


def list_sets(path: Path, with_unlisted: bool = False) -> list[SetInfo]:
    with closing(_Connection(path)) as connection:
        return connection.call(protocol.ListSets(with_unlisted), protocol.Sets).sets


def evict(path: Path, fingerprint: str = "", device: str | None = None) -> list[SetInfo]:
    """Drop the unleased sets whose fingerprint starts with `fingerprint`, and return them."""
    with closing(_Connection(path)) as connection:
        return connection.call(protocol.Evict(fingerprint, device), protocol.Sets).sets
