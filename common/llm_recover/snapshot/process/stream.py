"""The peer of `criu --stream`: a program that moves images between CRIU's pipes and an archive.

For each image CRIU sends a length and a protobuf with its name. On a restore we answer whether it
exists. Then the pipe's descriptor arrives. Several pipes are open at once.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from llm_recover.archive.blocks import RUN_BYTES, address_of
from llm_recover.archive.files import ArchiveReader, ArchiveWriter
from llm_recover.snapshot.process import helper
from llm_recover.system.units import MIB

_LENGTH, _IOVEC = struct.Struct("<I"), struct.Struct("PN")
_PIPE_BYTES = MIB

_libc = ctypes.CDLL(None, use_errno=True)
_lent_for_good: list[
    deque[list[bytes]]
] = []  # the end of each image; we never learn when it is read


def _names(criu: socket.socket) -> Iterator[str]:
    while header := criu.recv(_LENGTH.size, socket.MSG_WAITALL):
        request = criu.recv(_LENGTH.unpack(header)[0], socket.MSG_WAITALL)
        yield request[2:].decode()  # after the field's tag and its length, which fits one byte


def _in_thread(
    move: Callable[[str, int], None], name: str, criu: socket.socket
) -> threading.Thread:
    (pipe,) = socket.recv_fds(criu, 1, 1)[1]
    if name.startswith("pages"):
        with suppress(OSError):  # a small pipe is only slower
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    thread = threading.Thread(target=helper.run, args=[lambda: move(name, pipe)])
    thread.start()
    return thread


def capture(criu: socket.socket, writer: ArchiveWriter) -> None:
    """Prints the bytes taken so far, and last the archive's summary."""

    def chunks(pipe: int) -> Iterator[bytes]:
        with open(pipe, "rb") as file:
            while chunk := file.read(RUN_BYTES):
                helper.say(str(writer.size))
                yield chunk

    def store(name: str, pipe: int) -> None:
        writer.write(name, chunks(pipe))

    for thread in [_in_thread(store, name, criu) for name in _names(criu)]:
        thread.join()
    helper.say(msgspec.json.encode(writer.finish()).decode())


def _lend(pipe: int, pieces: list[bytes], lent: deque[list[bytes]]) -> None:
    """Put the pages of `pieces` into the pipe, without a copy, and as many at once as fit.

    They must not be reused until CRIU has read them, so `lent` keeps a pipeful of the latest.
    """
    lent.append(pieces)
    spans = deque((address_of(piece), len(piece)) for piece in pieces)
    while spans:
        vector = b"".join(_IOVEC.pack(*span) for span in spans)
        taken = _libc.vmsplice(pipe, vector, ctypes.c_size_t(len(spans)), 0)
        if taken < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        while taken:
            address, size = spans.popleft()
            if taken < size:
                spans.appendleft((address + taken, size - taken))
            taken = max(taken - size, 0)
    while sum(len(piece) for run in list(lent)[1:] for piece in run) >= _PIPE_BYTES:
        lent.popleft()


def serve(criu: socket.socket, reader: ArchiveReader) -> None:
    def send(name: str, pipe: int) -> None:
        lent: deque[list[bytes]] = deque()
        _lent_for_good.append(lent)
        with suppress(BrokenPipeError):  # CRIU reads only what it needs
            for pieces in reader.read_runs(name):
                _lend(pipe, pieces, lent)
        # Not after an error: CRIU would take the image for complete.
        os.close(pipe)

    for name in _names(criu):
        exists = name in reader.index
        criu.sendall(_LENGTH.pack(2) + bytes([8, exists]))  # a protobuf with one boolean
        if exists:
            _in_thread(send, name, criu)


def main(mode: str, listener: str, path: str, setting: str) -> None:
    helper.keep_freed_memory()
    criu, _ = socket.socket(fileno=int(listener)).accept()
    if mode == "capture":
        capture(criu, ArchiveWriter(Path(path), compress=setting == "lz4"))
    else:
        serve(criu, ArchiveReader(Path(path), index_checksum=setting))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
