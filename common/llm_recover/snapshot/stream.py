"""The peer of `criu --stream`: a program that moves images between CRIU's pipes and an archive.

For each image CRIU sends a length and a protobuf with its name. On a restore we answer whether it
exists. Then the pipe's descriptor arrives. Several pipes are open at once.
"""

import fcntl
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from llm_recover.snapshot import helper
from llm_recover.snapshot.archive import Reader, Writer
from llm_recover.snapshot.blocks import RUN_BYTES
from llm_recover.units import MIB

_LENGTH = struct.Struct("<I")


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
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)
    thread = threading.Thread(target=helper.run, args=[lambda: move(name, pipe)])
    thread.start()
    return thread


def capture(criu: socket.socket, writer: Writer) -> None:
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


def serve(criu: socket.socket, reader: Reader) -> None:
    def send(name: str, pipe: int) -> None:
        with suppress(BrokenPipeError):  # CRIU reads only what it needs
            for piece in reader.read(name):
                rest = memoryview(piece)
                while rest:
                    rest = rest[os.write(pipe, rest) :]
        # Not after an error: CRIU would take the image for complete.
        os.close(pipe)

    for name in _names(criu):
        exists = name in reader.index
        criu.sendall(_LENGTH.pack(2) + bytes([8, exists]))  # a protobuf with one boolean
        if exists:
            _in_thread(send, name, criu)


def main(mode: str, listener: str, path: str, setting: str) -> None:
    criu, _ = socket.socket(fileno=int(listener)).accept()
    if mode == "capture":
        capture(criu, Writer(Path(path), compress=setting == "lz4"))
    else:
        serve(criu, Reader(Path(path), index_checksum=setting))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
