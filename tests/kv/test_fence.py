"""The fence on the host, against a real process whose threads keep writing."""

import asyncio
import mmap
import os
import signal
import subprocess
import sys

import pytest

from harness.servers import wait_until
from llm_recover.memory.host import HOST
from llm_recover.supervisor.kv import fence

# Its main thread has exited, as has any thread whose death is the first that we hear of.
WRITER = """
import ctypes, itertools, mmap, sys, threading
page = mmap.mmap(int(sys.argv[1]), 8)
def write():
    for count in itertools.count(1):
        page[:] = count.to_bytes(8)
threading.Thread(target=write).start()
ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.fixture
def writer():
    with os.fdopen(os.memfd_create("page"), "wb") as file:
        file.truncate(8)
        command = [sys.executable, "-c", WRITER, str(file.fileno())]
        with subprocess.Popen(command, pass_fds=[file.fileno()]) as process:
            page = mmap.mmap(file.fileno(), 8)
            try:
                wait_until(lambda: any(page[:]))
                yield process, page
            finally:
                process.kill()


async def wait_for(pid):
    waiting = fence.Fence()
    waiting.add_writer(pid, HOST)
    return await waiting.wait()


def test_nothing_is_written_after_it(writer):
    process, page = writer
    process.kill()
    assert asyncio.run(wait_for(process.pid))
    at_the_fence = page[:]
    process.wait()
    assert page[:] == at_the_fence


def test_a_process_that_is_only_stopped_is_not_fenced(writer, monkeypatch):
    process, page = writer
    monkeypatch.setattr(fence, "TIMEOUT_SECONDS", 0.2)
    process.send_signal(signal.SIGSTOP)
    assert not asyncio.run(wait_for(process.pid))
    at_the_deadline = page[:]
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: page[:] != at_the_deadline)
