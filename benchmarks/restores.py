"""Times CRIU's restore of one snapshot in three stored forms, from the page cache and slow storage.

As a program, this is the streaming helper with its reads held to the slow rate.
"""

import asyncio
import os
import runpy
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing
from unittest import mock

from harness.snapshots import CRIU
from llm_recover.archive.files import ArchiveReader, ArchiveWriter
from llm_recover.snapshot.process import criu as driver
from llm_recover.snapshot.process import helper
from llm_recover.snapshot.process.sandbox import Sandbox
from llm_recover.snapshot.store import Snapshot
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.orphans import adopt_orphans
from llm_recover.system.processes import Child

SLOW_BYTES_PER_SECOND = 200e6


def compare(path, directory, repeats):
    with closing(Snapshot(path)) as snapshot:
        images = snapshot.manifest.images
    (plain := directory / "plain").mkdir(parents=True)
    with (
        closing(ArchiveReader(path / "images", images.archive.index_checksum)) as reader,
        closing(ArchiveWriter(directory / "raw", compress=False)) as writer,
    ):
        for name in reader.index:
            writer.write(name, map(b"".join, reader.read_runs(name)))
            with (plain / name).open("wb") as file:
                file.writelines(reader.read(name))
        raw = directory / "raw", writer.finish().index_checksum
    os.sync()
    return asyncio.run(
        _time_all(images, (path / "images", images.archive.index_checksum), raw, plain, repeats)
    )


async def _time_all(images, compressed, raw, plain, repeats):
    adopt_orphans()
    criu, seconds = await driver.Criu.find(CRIU, plain.parent), defaultdict(list)

    async def timed(name, restore, *arguments):
        tree = ProcessTree("clone", Sandbox(criu.pasta))
        pipes = {images.stdin: tree.stdin, images.stdout: tree.stdout}
        began = time.perf_counter()
        try:
            await restore(*arguments, tree.sandbox.network, pipes, tree.adopt)
            seconds[name].append(time.perf_counter() - began)
        finally:
            await tree.destroy()

    async def restore_plain(network, pipes, adopt):
        (plain / "pid").unlink(missing_ok=True)
        inherited = {**pipes, driver._NETWORK: network}
        command = [criu.program, "restore", "-d", "--root", "/", "--pidfile", "pid", "-D", plain]
        command += [option for option in driver._OPTIONS if option != "--stream"]
        command += [f"--inherit-fd=fd[{fd}]:{name}" for name, fd in inherited.items()]
        child = Child(command, list(inherited.values()), tethered=False)
        assert await child.wait() == 0, child.lines
        await child.close()
        adopt(int((plain / "pid").read_text()))

    for _ in range(repeats):
        await timed("compressed", criu.restore, *compressed)
        await timed("plain_images", restore_plain)
    slow = [sys.executable, "-m", "benchmarks.restores"]
    with mock.patch.object(helper, "command", lambda _, *words: [*slow, *map(str, words)]):
        await timed("slow_compressed", criu.restore, *compressed)
        await timed("slow_uncompressed", criu.restore, *raw)
    return seconds


def _stream_from_slow_storage():
    read, one_at_a_time, free_at = os.pread, threading.Lock(), 0

    def slow_read(descriptor, size, offset):
        nonlocal free_at
        with one_at_a_time:
            free_at = done_at = max(free_at, time.monotonic()) + size / SLOW_BYTES_PER_SECOND
        data = read(descriptor, size, offset)
        time.sleep(max(done_at - time.monotonic(), 0))
        return data

    os.pread = slow_read
    runpy.run_module("llm_recover.snapshot.process.stream", run_name="__main__")


if __name__ == "__main__":
    _stream_from_slow_storage()
