"""Typed messages and file descriptors over a Unix stream socket.

A frame is a 4-byte big-endian length, then the msgpack array `[version, message]`.
Descriptors travel as SCM_RIGHTS with the frame's first byte.
"""

import asyncio
import errno
import os
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from llm_recover.errors import ProtocolError, VersionError
from llm_recover.system import scarcity
from llm_recover.system.units import MIB
from llm_recover.system.waiting import TICKS, running_timeout

MAX_MESSAGE_BYTES = 64 * MIB
MAX_DESCRIPTORS = 250  # the kernel passes 253 at most
_LENGTH = struct.Struct(">I")
_ENVELOPE = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])

Incoming = TypeVar("Incoming")


class Message(msgspec.Struct, tag=True):
    """Encoded as a map whose `type` is the class name."""


class Codec(Generic[Incoming]):
    """One end of a protocol: its version, and the messages that this end accepts."""

    def __init__(self, version: int, incoming: object) -> None:
        """`incoming` is a message's class, or a union of such classes."""
        self._version = version
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def encode(self, message: Message) -> bytes:
        body = msgspec.msgpack.encode((self._version, message))
        _check_length(len(body))
        return _LENGTH.pack(len(body)) + body

    async def read(self, stream: asyncio.StreamReader, limit: int = MAX_MESSAGE_BYTES) -> Incoming:
        """For a connection that carries no descriptors."""
        try:
            (length,) = _LENGTH.unpack(await stream.readexactly(_LENGTH.size))
            _check_length(length, limit)
            return self.decode(await stream.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None

    def decode(self, body: bytes | bytearray) -> Incoming:
        try:
            version, message = _ENVELOPE.decode(body)
            if version != self._version:
                raise VersionError(
                    f"protocol version {version} is not supported; this side speaks {self._version}"
                )
            return self._decoder.decode(message)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"malformed message: {error}") from error


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _check_length(length: int, limit: int = MAX_MESSAGE_BYTES) -> None:
    if length > limit:
        raise ProtocolError(f"a message of {length} bytes exceeds the limit of {limit}")


class _Endpoint(Generic[Incoming]):
    def __init__(self, sock: socket.socket, codec: Codec[Incoming]) -> None:
        self.socket = sock
        self._codec = codec
        self._frame = bytearray()
        self._descriptors: list[int] = []

    def take_descriptors(self) -> list[int]:
        """The descriptors received so far. The caller closes them."""
        descriptors = self._descriptors
        self._descriptors = []
        return descriptors

    def close(self) -> None:
        self.socket.close()
        close_all(self.take_descriptors())

    def _missing(self) -> int:
        """The bytes that the frame still lacks, as far as is known."""
        if len(self._frame) < _LENGTH.size:
            return _LENGTH.size - len(self._frame)
        length: int = _LENGTH.unpack_from(self._frame)[0]
        _check_length(length)
        return _LENGTH.size + length - len(self._frame)

    def _read_some(self) -> None:
        # Never past the frame's end, so that descriptors stay with their message.
        data, descriptors, flags, _ = socket.recv_fds(
            self.socket, min(self._missing(), MIB), MAX_DESCRIPTORS
        )
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        is_truncated = flags & socket.MSG_CTRUNC
        if is_truncated and len(descriptors) < MAX_DESCRIPTORS:
            raise OSError(errno.EMFILE, "no room for more file descriptors; check `ulimit -n`")
        if is_truncated or len(self._descriptors) > MAX_DESCRIPTORS:
            raise ProtocolError("too many file descriptors in one message")
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._frame += data

    def _write_some(self, data: memoryview, descriptors: Sequence[int]) -> memoryview:
        """Returns the part of `data` that is yet to be written."""
        if descriptors:
            written = socket.send_fds(self.socket, [data], descriptors)
        else:
            written = self.socket.send(data, socket.MSG_NOSIGNAL)
        return data[written:]

    def _take_message(self) -> Incoming:
        frame = self._frame
        self._frame = bytearray()
        return self._codec.decode(frame[_LENGTH.size :])


class Channel(_Endpoint[Incoming]):
    """The blocking end. The socket's timeout applies to every call."""

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        rest = self._write_some(memoryview(self._codec.encode(message)), descriptors)
        while rest:
            rest = self._write_some(rest, ())

    def receive(self) -> Incoming:
        while self._missing():
            self._read_some()
        return self._take_message()

    def receive_within(self, seconds: float) -> Incoming:
        """Counts only the time for which this process runs, as `running_timeout` does."""
        self.socket.settimeout(seconds / TICKS)
        for _ in range(TICKS - 1):
            with suppress(TimeoutError):
                return self.receive()
        return self.receive()


class AsyncChannel(_Endpoint[Incoming]):
    """The asyncio end. A peer may be silent between messages, but not stall within one."""

    def __init__(
        self, sock: socket.socket, codec: Codec[Incoming], stall_timeout: float = 10
    ) -> None:
        super().__init__(sock, codec)
        sock.setblocking(False)
        self._stall_timeout = stall_timeout
        self._sending = asyncio.Lock()

    async def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        loop = asyncio.get_running_loop()
        rest = memoryview(self._codec.encode(message))
        async with self._sending, running_timeout(self._stall_timeout):
            while rest:
                try:
                    rest = self._write_some(rest, descriptors)
                    descriptors = ()  # they went with the first byte
                except BlockingIOError:
                    await self._until(loop.add_writer, loop.remove_writer)

    async def receive(self) -> Incoming:
        await self.readable()
        if self._brings_descriptors():  # which the kernel would drop if we had no room
            await scarcity.until_spare()
        async with running_timeout(self._stall_timeout):
            while self._missing():
                try:
                    self._read_some()
                except BlockingIOError:
                    await self.readable()
        return self._take_message()

    async def readable(self) -> None:
        """Wait until the peer sends something or hangs up."""
        loop = asyncio.get_running_loop()
        await self._until(loop.add_reader, loop.remove_reader)

    def _brings_descriptors(self) -> bool:
        try:
            _, _, flags, _ = self.socket.recvmsg(1, 0, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        return bool(flags & socket.MSG_CTRUNC)

    async def _until(self, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
        ready = asyncio.Event()
        descriptor = self.socket.fileno()
        watch(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(descriptor)
