"""What the supervisor knows of an engine's end at the moment when it reports the failure."""

import asyncio
import functools
import os
import select
import shutil
import signal
import sys
from contextlib import AsyncExitStack, closing

import pytest

from harness.servers import environment, wait_until
from llm_recover.contract import control, operations
from llm_recover.contract.plugin import Endpoint
from llm_recover.policy.symptoms import Symptoms
from llm_recover.snapshot.process.sandbox import Sandbox
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.hangs import HangWatch
from llm_recover.supervisor.engines.link import Link
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.system import out_of_memory, processes
from llm_recover.system.listener import Listener
from llm_recover.system.wire import AsyncChannel

pytestmark = pytest.mark.slow

# A server and its worker, with many threads each. The last to join says that they are ready.
ENGINE = """
import os, resource, signal, sys, threading
from llm_recover.contract import control
from llm_recover.contract.canary import Canary
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline

def crash(*_):
    try:
        with line.failures_reported():
            for _ in range(50):
                line.report_leftover("/nonexistent")
            raise KeyError("the prompt")
    finally:
        os._exit(9)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGUSR1, crash)
signal.signal(signal.SIGUSR2, lambda *_: os._exit(3))
joined, has_joined = os.pipe()
is_server = os.fork() != 0
line = lifeline.join(Role.SERVER if is_server else Role.WORKER)
for _ in range(20):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
if is_server:
    os.read(joined, 1)
    line.send(control.Ready(Canary("float32", []), [], {}, {}))
else:
    os.write(has_joined, b"x")
for _ in range(6000):
    threading.Event().wait(0.01)
"""


class Observer:
    def __init__(self):
        self.ready = asyncio.Event()
        self.failure = asyncio.get_running_loop().create_future()

    def engine_ready(self, engine, ready):
        engine.become_ready(ready.plans)
        self.ready.set()

    def engine_failed(self, engine, cause, reason):
        self.failure.set_result(engine.symptoms)
        engine.kill()


async def serve_lifeline(engine, sock):
    with closing(AsyncChannel(sock, control.SUPERVISOR)) as channel:
        await engine.serve_lifeline(Link(await channel.receive(), channel))


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """Returns a ready engine, and the future of its symptoms."""
    # This engine offers no operation, so the watch's questions would fail it.
    monkeypatch.setattr(HangWatch, "until_hung", lambda _: asyncio.Event().wait())

    async def start(sandbox=None):
        path = tmp_path / "control.sock"
        http_socket = str(tmp_path / "e1" / "http.sock")
        assignment = control.Assignment(
            "e1",
            http_socket,
            Endpoint("", 0),
            [],
            60,
            0,
            None,
            [],
            False,
            False,
            False,
            True,
            0,
            "",
        )
        observer = Observer()
        engine = EngineHandle(assignment, "cold", ProcessTree("e1", sandbox), 60, observer)
        listener = Listener(path, functools.partial(serve_lifeline, engine))
        cleanup.push_async_callback(listener.close)
        cleanup.push_async_callback(engine.destroy)
        cleanup.callback(engine.kill)
        variables = {control.ENGINE_VARIABLE: "e1", control.SOCKET_VARIABLE: path}
        engine.tree.run([sys.executable, "-c", ENGINE], environment(**variables))
        engine.watch_processes()
        await asyncio.wait_for(observer.ready.wait(), 60)
        return engine, asyncio.wait_for(observer.failure, 60)

    async with AsyncExitStack() as cleanup:
        yield start


@pytest.fixture(params=[False, True])
def is_sandboxed(request):
    return request.param and bool(request.getfixturevalue("criu"))


@pytest.mark.parametrize("process", [0, 1])
@pytest.mark.parametrize(
    ("signum", "status"), [(signal.SIGKILL, -9), (signal.SIGSEGV, -11), (signal.SIGUSR2, 3)]
)
async def test_the_exit_status_is_that_of_the_process_that_died(
    start, process, is_sandboxed, signum, status
):
    engine, symptoms = await start(Sandbox(shutil.which("true")) if is_sandboxed else None)
    os.kill(engine.pids[process], signum)
    assert await symptoms == Symptoms(exit_status=status)


@pytest.mark.parametrize("process", [0, 1])
async def test_an_error_is_known_though_its_process_died_before_it_was_read(start, process):
    engine, symptoms = await start()
    engine.has_served = True
    pid = engine.pids[process]
    os.kill(pid, signal.SIGUSR1)
    with closing(os.fdopen(os.pidfd_open(pid))) as ended:
        select.select([ended], [], [], 60)  # holds the event loop up
    found = await symptoms
    assert (found.exception, found.exit_status) == ("KeyError", 9)
    assert "KeyError: 'the prompt'" in found.message


async def test_a_failed_command_names_its_error(start):
    engine, symptoms = await start()
    await engine.require(engine.links.ask_server(operations.Check()), "answer", 60)
    found = await symptoms
    assert (found.exception, found.exit_status) == ("ProtocolError", None)
    assert "does not offer it" in found.message


@pytest.mark.parametrize(("signum", "expected"), [(signal.SIGKILL, True), (signal.SIGSEGV, False)])
async def test_a_sigkill_is_for_memory_if_the_kernels_count_has_risen(
    start, monkeypatch, signum, expected
):
    engine, symptoms = await start()
    before = out_of_memory.count_kills()
    monkeypatch.setattr(out_of_memory, "count_kills", lambda: before + 1)
    os.kill(engine.pids[1], signum)
    assert (await symptoms).is_out_of_memory == expected


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_hang_tells_whether_a_process_was_stopped(start, is_stopped):
    engine, symptoms = await start()
    if is_stopped:
        os.kill(engine.pids[1], signal.SIGSTOP)
        wait_until(lambda: processes.is_stopped(engine.pids[1]))
    await engine.require(asyncio.Event().wait(), "answer", 0.01)
    assert await symptoms == Symptoms(was_stopped=is_stopped)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/pod/ours", "pod/memory.events"), ("4:memory:/ours", "memory/ours/memory.oom_control")],
)
def test_kills_are_counted_in_our_own_group(tmp_path, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("oom_kill_disable 0\noom_kill 123456\n")
    assert out_of_memory.count_kills(tmp_path, tmp_path / "cgroup") == 123456
