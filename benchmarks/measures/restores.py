"""Times CRIU's restore of one snapshot in three stored forms, from the page cache and slow storage.

As a program, this is the streaming helper with its reads held to the slow rate.
"""

import asyncio
import functools
import os
import runpy
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from harness.snapshots import CRIU
from llm_recover.archive.files import ArchiveReader, ArchiveWriter
from llm_recover.snapshot.process import helper
from llm_recover.snapshot.process.criu import Criu, Stream
from llm_recover.snapshot.process.sandbox import Sandbox
from llm_recover.snapshot.store import Snapshot
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.orphans import adopt_orphans

SLOW_BYTES_PER_SECOND = 200e6

Adopt = Callable[[int], None]
Restore = Callable[[int, dict[str, int], Adopt], Awaitable[None]]  # the end of `Criu.restore`


@dataclass(frozen=True)
class RestoreSeconds:
    compressed: list[float] = field(default_factory=list)  # as the product stores it
    plain_images: list[float] = field(default_factory=list)  # CRIU's own files, with no stream
    slow_compressed: list[float] = field(default_factory=list)
    slow_uncompressed: list[float] = field(default_factory=list)


def measure(path: Path, directory: Path, repeats: int) -> RestoreSeconds:
    """Of the snapshot at `path`. Its other forms are written to `directory`."""
    adopt_orphans()
    return asyncio.run(_measure(path, directory, repeats))


async def _measure(path: Path, directory: Path, repeats: int) -> RestoreSeconds:
    with closing(Snapshot(path)) as snapshot:
        images = snapshot.manifest.images
    archive = path / "images"
    checksum = images.archive.index_checksum
    with closing(ArchiveReader(archive, checksum)) as reader:
        raw_checksum = _write_uncompressed(reader, directory / "raw")
        _write_plain_images(reader, directory / "plain")
    os.sync()

    criu = await Criu.find(CRIU, directory)
    compressed = functools.partial(criu.restore, Stream(archive, checksum))
    uncompressed = functools.partial(criu.restore, Stream(directory / "raw", raw_checksum))
    plain_images = functools.partial(criu.restore, directory / "plain")

    async def seconds_of(restore: Restore) -> float:
        tree = ProcessTree("clone", Sandbox(criu.pasta))
        assert tree.sandbox is not None
        pipes = {images.stdin: tree.stdin, images.stdout: tree.stdout}
        began = time.perf_counter()
        try:
            await restore(tree.sandbox.network, pipes, tree.adopt)
            return time.perf_counter() - began
        finally:
            await tree.destroy()

    seconds = RestoreSeconds()
    for _ in range(repeats):
        seconds.compressed.append(await seconds_of(compressed))
        seconds.plain_images.append(await seconds_of(plain_images))
    with mock.patch.object(helper, "command", _slow_helper_command):
        seconds.slow_compressed.append(await seconds_of(compressed))
        seconds.slow_uncompressed.append(await seconds_of(uncompressed))
    return seconds


def _write_uncompressed(reader: ArchiveReader, archive: Path) -> str:
    """Returns the checksum of its index."""
    with closing(ArchiveWriter(archive, compress=False)) as writer:
        for name in reader.index:
            writer.write(name, map(b"".join, reader.read_runs(name)))
        return writer.finish().index_checksum


def _write_plain_images(reader: ArchiveReader, directory: Path) -> None:
    directory.mkdir()
    for name in reader.index:
        with (directory / name).open("wb") as file:
            file.writelines(reader.read(name))


def _slow_helper_command(_module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", __name__, *map(str, arguments)]


def _stream_from_slow_storage() -> None:
    pread = os.pread
    lock = threading.Lock()
    busy_until = 0.0

    def slow_pread(descriptor: int, size: int, offset: int) -> bytes:
        nonlocal busy_until
        with lock:  # the storage serves one read after another
            done_at = max(busy_until, time.monotonic()) + size / SLOW_BYTES_PER_SECOND
            busy_until = done_at
        data = pread(descriptor, size, offset)
        time.sleep(max(done_at - time.monotonic(), 0))
        return data

    os.pread = slow_pread  # never undone: the helper's threads read on after its `main` returns
    runpy.run_module("llm_recover.snapshot.process.stream", run_name="__main__")


if __name__ == "__main__":
    _stream_from_slow_storage()
