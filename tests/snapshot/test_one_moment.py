"""A dump shows its processes at one moment, however late its pages are read."""

import asyncio
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.servers import environment, run, wait_until
from llm_recover.snapshot.process import helper
from llm_recover.snapshot.process.criu import Criu, Stream
from llm_recover.snapshot.process.sandbox import Sandbox
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.orphans import adopt_orphans
from llm_recover.system.processes import is_stopped
from llm_recover.system.waiting import ends_within

pytestmark = pytest.mark.slow

# It ends once its memory disagrees with its registers.
COUNTER = """
volatile long in_memory[16];
int main(void) {
    for (long in_register = 0;; in_register++)
        for (int i = 0; i < 16; i++)
            if (in_memory[i]++ != in_register)
                return 1;
}
"""
LATE_STREAMER = """
import runpy, time
from llm_recover.archive.files import ArchiveWriter

def write_late(writer, name, chunks, write=ArchiveWriter.write):
    time.sleep(1.5 if name.startswith("pages") else 0)
    write(writer, name, chunks)

ArchiveWriter.write = write_late
runpy.run_module("llm_recover.snapshot.process.stream", run_name="__main__")
"""


async def dump_and_restore(program, counter, directory):
    criu = await Criu.find(program, directory)
    original = ProcessTree("original", Sandbox(criu.pasta))
    clone = ProcessTree("clone", Sandbox(criu.pasta))
    try:
        original.run([str(counter)], environment())
        # The leader starts its second thread after the counter.
        wait_until(lambda: psutil.Process(original.pid).num_threads() == 2)
        names = [str(Path(f"/proc/{original.pid}/fd/{n}").readlink()) for n in (0, 1)]
        archive = directory / "images"
        summary = await criu.dump(original.pid, original.sandbox.network, archive, True, print)
        assert [is_stopped(pid) for pid in original.members()] == [False, False]

        pipes = dict(zip(names, (clone.stdin, clone.stdout), strict=True))
        stream = Stream(archive, summary.index_checksum)
        await criu.restore(stream, clone.sandbox.network, pipes, clone.adopt)
        assert not await ends_within(1.5, clone.until_leader_exits())
    finally:
        await original.destroy()
        await clone.destroy()


def dump_in_this_process(program, counter, directory):
    adopt_orphans()
    helper.command = lambda _, *words: [sys.executable, "-c", LATE_STREAMER, *map(str, words)]
    asyncio.run(dump_and_restore(Path(program), counter, Path(directory)))


def test_what_a_process_writes_after_its_dump_is_not_in_it(criu, tmp_path):
    counter = tmp_path / "counter"
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", counter], input=COUNTER.encode(), check=True)
    # In a child, since it adopts orphans for good.
    result = run(sys.executable, __file__, criu, counter, tmp_path)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    dump_in_this_process(*sys.argv[1:])
