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
from llm_recover.system import libc
from llm_recover.system.units import MIB

_LENGTH = struct.Struct("<I")
_IOVEC = struct.Struct("PN")
_PIPE_BYTES = MIB
# Protobufs with one boolean field.
_EXISTS = b"\x08\x01"
_DOES_NOT_EXIST = b"\x08\x00"

# The last runs of each image. We never learn when CRIU has read them, so they are never freed.
_kept_until_exit: list[deque[list[bytes]]] = []


def _names(criu: socket.socket) -> Iterator[str]:
    while header := criu.recv(_LENGTH.size, socket.MSG_WAITALL):
        (length,) = _LENGTH.unpack(header)
        request = criu.recv(length, socket.MSG_WAITALL)
        yield request[2:].decode()  # after the field's tag and its length, which fits one byte


def _in_thread(
    move: Callable[[str, int], None], name: str, criu: socket.socket
) -> threading.Thread:
    """Receive the image's pipe from CRIU, and start `move` on it."""
    _, (pipe,), _, _ = socket.recv_fds(criu, 1, 1)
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

    threads = [_in_thread(store, name, criu) for name in _names(criu)]
    for thread in threads:
        thread.join()
    helper.say(msgspec.json.encode(writer.finish()).decode())


def _splice(pipe: int, pieces: list[bytes], kept: deque[list[bytes]]) -> None:
    """Put the pages of `pieces` into the pipe, without a copy, and as many at once as fit.

    They must not be freed until CRIU has read them, so `kept` holds a pipeful of the latest runs.
    """
    kept.append(pieces)
    spans = deque((address_of(piece), len(piece)) for piece in pieces)
    while spans:
        vector = b"".join(_IOVEC.pack(*span) for span in spans)
        taken = libc.call("vmsplice", pipe, vector, ctypes.c_size_t(len(spans)), 0)
        while taken > 0:
            address, size = spans.popleft()
            if taken < size:
                spans.appendleft((address + taken, size - taken))
            taken -= size
    # The oldest run has left the pipe once a pipeful has followed it.
    while sum(len(piece) for run in list(kept)[1:] for piece in run) >= _PIPE_BYTES:
        kept.popleft()


def serve(criu: socket.socket, reader: ArchiveReader) -> None:
    def send(name: str, pipe: int) -> None:
        kept: deque[list[bytes]] = deque()
        _kept_until_exit.append(kept)
        with suppress(BrokenPipeError):  # CRIU reads only what it needs
            for pieces in reader.read_runs(name):
                _splice(pipe, pieces, kept)
        # Not after an error: CRIU would take the image for complete.
        os.close(pipe)

    for name in _names(criu):
        exists = name in reader.index
        reply = _EXISTS if exists else _DOES_NOT_EXIST
        criu.sendall(_LENGTH.pack(len(reply)) + reply)
        if exists:
            _in_thread(send, name, criu)


def main(mode: str, listener: str, path: str, setting: str) -> None:
    """To "capture", `setting` is "lz4" or "raw". To "serve", it is the index's checksum."""
    helper.keep_freed_memory()
    criu, _ = socket.socket(fileno=int(listener)).accept()
    if mode == "capture":
        capture(criu, ArchiveWriter(Path(path), compress=setting == "lz4", is_thorough=True))
    else:
        serve(criu, ArchiveReader(Path(path), index_checksum=setting))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
