"""The supervisor's end of a real lifeline, to a process that offers only what every one does."""

import asyncio
import sys
from contextlib import closing

import pytest

from harness.scriptable_engine.command import MODULE
from harness.servers import Server, environment
from llm_recover.contract import control, operations
from llm_recover.contract.kv import KvVerdict
from llm_recover.contract.plugin import Endpoint
from llm_recover.contract.roles import Place
from llm_recover.supervisor.engines.link import CommandError, Link
from llm_recover.supervisor.engines.links import Links
from llm_recover.system import unix
from llm_recover.system.wire import AsyncChannel

pytestmark = pytest.mark.timeout(60)

ASSIGNMENT = control.Assignment(
    engine="e1",
    http_socket="",
    endpoint=Endpoint("127.0.0.1", 0),
    gms_sockets=[],
    timeout=60,
    shadows=0,
    shadow_memory=None,
    plans=[],
    reload_weights=False,
    run_loader=False,
    beside_primary=False,
    keep_kv=True,
    seed=0,
    secret="secret",
)


@pytest.fixture
async def worker(tmp_path):
    """The link to the scriptable engine's worker."""
    path = tmp_path / "control.sock"
    env = environment(**{control.ENGINE_VARIABLE: "e1", control.SOCKET_VARIABLE: path})
    command = sys.executable, "-m", MODULE, "--worker", "--script", tmp_path
    with unix.listen_privately(path) as listener, Server(command, tmp_path, env):
        listener.setblocking(False)
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        with closing(AsyncChannel(connection, control.SUPERVISOR)) as channel:
            link = Link(await channel.receive(), channel)
            serving = asyncio.create_task(link.serve(ASSIGNMENT, print, lambda: None))
            yield link
            link.close()  # which kills the process
            await serving


async def test_an_operation_that_a_process_does_not_offer_is_an_error(worker):
    for operation in (
        operations.Promote(1, KvVerdict.KEEP),
        operations.Ping(),
        operations.Release(),
    ):
        name = type(operation).__name__
        with pytest.raises(CommandError, match=f"{name} failed .*: this process does not offer it"):
            await worker.ask(operation)
    with pytest.raises(CommandError, match="this process does not hold rank 0"):
        await worker.ask(operations.Checksum(Place()))

    links = Links()
    links.add(worker)
    links.rank_count = 1
    with pytest.raises(CommandError, match="it must have one API server, and 0 have joined"):
        await links.ask_server(operations.Promote(1, KvVerdict.KEEP))
    with pytest.raises(CommandError, match="0 of its 1 rank"):
        await links.ask_ranks(lambda _, place: operations.Checksum(place))

    assert "worker.py" in await worker.ask(operations.Stacks())  # it has survived all of that
