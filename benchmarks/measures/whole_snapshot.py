"""Recovery by a snapshot of the stock engine, with its weights and its KV cache inside.

The product has no such mode. This uses its namespaces, its CRIU driver and its compression.
"""

import asyncio
import shutil
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.measures.setup import START_TIMEOUT_SECONDS, Setup
from benchmarks.measures.timing import END, RESTORE, Phases, Stopwatch, first_token_seconds, settle
from harness.engines import Client
from harness.servers import wait_until
from harness.snapshots import CRIU
from llm_recover.servers.background import free_port, is_alive
from llm_recover.snapshot.process import cuda, sandbox
from llm_recover.snapshot.process.criu import Criu, Stream
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.orphans import adopt_orphans
from llm_recover.system.processes import inner_pid


class _SandboxedEngine(Client):
    """A stock engine in namespaces of its own. Only `call` can reach its port."""

    timeout = START_TIMEOUT_SECONDS

    def __init__(self, tag: str, criu: Criu, port: int) -> None:
        self.sandbox = sandbox.Sandbox(criu.pasta)
        self.tree = ProcessTree(tag, self.sandbox)
        self.url = f"http://127.0.0.1:{port}"

    def wait_until(self, condition: Callable[[], bool], timeout: float, interval: float) -> None:
        wait_until(lambda: condition() or not is_alive(self.tree.pid), timeout, interval)

    def call(self, function: Callable[[Client], object]) -> None:
        """Runs it in the engine's network namespace, and leaves no connection open."""

        def call_and_hang_up() -> None:
            with self.http:
                function(self)

        self.sandbox.spawn(call_and_hang_up)

    def pipe_name(self, descriptor: int) -> str:
        return str(Path(f"/proc/{self.tree.pid}/fd/{descriptor}").readlink())


def measure(setup: Setup, count: int) -> list[Phases]:
    adopt_orphans()
    directory = setup.new_directory("whole")
    images = directory / "images"
    images.mkdir()
    with (directory / "output.log").open("w") as log, redirect_stdout(log):
        samples = asyncio.run(_measure(setup, directory, images / "all", count))
    shutil.rmtree(images)
    return samples


async def _measure(setup: Setup, directory: Path, archive: Path, count: int) -> list[Phases]:
    criu = await Criu.find(CRIU, directory)
    port = free_port()
    command = [str(word) for word in setup.kind.command(setup.model, port, *setup.flags)]
    samples = []
    engine = _SandboxedEngine("stock", criu, port)
    try:
        engine.tree.run(command, setup.environment(**sandbox.ENVIRONMENT))
        engine.call(lambda server: first_token_seconds(server.wait_until_up()))
        settle()
        stdin = engine.pipe_name(0)
        stdout = engine.pipe_name(1)
        suspended = await cuda.checkpoint(engine.tree.members(), START_TIMEOUT_SECONDS)
        inner_cuda_pids = set(map(inner_pid, suspended))
        summary = await criu.dump(
            engine.tree.pid, engine.sandbox.network, archive, compress=True, watch=lambda _: None
        )
        for _ in range(count):
            settle()
            stopwatch = Stopwatch()
            killed = engine
            engine = _SandboxedEngine("clone", criu, port)
            await killed.tree.destroy()
            stopwatch.mark(END)
            tree = engine.tree
            pipes = {stdin: tree.stdin, stdout: tree.stdout}
            network = engine.sandbox.network
            await criu.restore(Stream(archive, summary.index_checksum), network, pipes, tree.adopt)
            cuda_pids = [pid for pid in tree.members() if inner_pid(pid) in inner_cuda_pids]
            await cuda.restore(cuda_pids, {}, START_TIMEOUT_SECONDS)
            stopwatch.mark(RESTORE)
            engine.call(stopwatch.mark_first_token)
            samples.append(stopwatch.phases)
    finally:
        await engine.tree.destroy()
    return samples
