"""A snapshot of the stock engine, with its weights and its KV cache inside.

The product has no such mode. This uses its namespaces, its CRIU driver and its compression.
"""

import asyncio
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.evaluation.laps import END, RESTORE, Laps
from benchmarks.timing import first_token, settle
from harness.engines import Client
from harness.servers import free_port, is_alive, wait_until
from harness.snapshots import CRIU
from llm_recover.snapshot.process import cuda, sandbox
from llm_recover.snapshot.process.criu import Criu
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.orphans import adopt_orphans
from llm_recover.system.processes import inner_pid

_TIMEOUT_SECONDS = 3600


class _Inside(Client):
    """Its calls must be made in the engine's network namespace."""

    timeout = _TIMEOUT_SECONDS

    def __init__(self, tree, port):
        self.tree, self.url = tree, f"http://127.0.0.1:{port}"

    def wait_until(self, condition, *times):
        wait_until(lambda: condition() or not is_alive(self.tree.pid), *times)

    def call(self, function):
        def and_hang_up():
            with self.http:
                function(self)

        self.tree.sandbox.spawn(and_hang_up)


def measure(setup, directory, count):
    adopt_orphans()
    with (directory / "output.log").open("w") as log, redirect_stdout(log):
        return asyncio.run(_measure(setup, directory, count))


async def _measure(setup, directory, count):
    criu, port, samples = await Criu.find(CRIU, directory), free_port(), []
    (directory / "images").mkdir()
    archive, command = directory / "images" / "all", setup.kind.command(setup.model, port)
    tree = ProcessTree("stock", sandbox.Sandbox(criu.pasta))
    try:
        tree.run([*map(str, command), *setup.flags], setup.environment(**sandbox.ENVIRONMENT))
        _Inside(tree, port).call(lambda server: first_token(server.wait_until_up()))
        settle()
        pipes = [str(Path(f"/proc/{tree.pid}/fd/{number}").readlink()) for number in (0, 1)]
        cuda_pids = set(map(inner_pid, await cuda.checkpoint(tree.members(), _TIMEOUT_SECONDS)))
        summary = await criu.dump(tree.pid, tree.sandbox.network, archive, True, lambda _: None)
        for _ in range(count):
            settle()
            laps, old, tree = Laps(), tree, ProcessTree("clone", sandbox.Sandbox(criu.pasta))
            await old.destroy()
            laps.lap(END)
            ours = dict(zip(pipes, (tree.stdin, tree.stdout), strict=True))
            network = tree.sandbox.network
            await criu.restore(archive, summary.index_checksum, network, ours, tree.adopt)
            users = [pid for pid in tree.members() if inner_pid(pid) in cuda_pids]
            await cuda.restore(users, {}, _TIMEOUT_SECONDS)
            laps.lap(RESTORE)
            _Inside(tree, port).call(laps.answer)
            samples.append(laps.phases)
    finally:
        await tree.destroy()
    return samples
