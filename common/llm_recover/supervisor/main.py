"""A replica's life, from its command line to its last process."""

import asyncio
import functools
import logging
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing

import uvloop

from llm_recover import options as option_parsing
from llm_recover.contract.plugin import plugin_for
from llm_recover.gateway.server import Gateway
from llm_recover.policy import events
from llm_recover.supervisor.control_socket import serve_connection
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.metrics import Metrics
from llm_recover.supervisor.orphans import adopt_orphans, reap_strays
from llm_recover.supervisor.replica import Replica
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.supervisor.state.run_dir import RunDir, registry
from llm_recover.supervisor.tasks import cancel
from llm_recover.system import unix
from llm_recover.system.waiting import first_of
from llm_recover.system.wire import accept_forever

logger = logging.getLogger(__name__)


def supervise(command: Sequence[str], flags: Mapping[str, str], listen: bool = True) -> int:
    """Serve until told to stop or unable to go on. Returns the exit status."""
    unix.raise_descriptor_limit()
    adopt_orphans()
    return uvloop.run(_run(command, flags, listen))


async def _run(command: Sequence[str], flags: Mapping[str, str], listen: bool) -> int:
    plugin = plugin_for(command)
    service = plugin.describe(command)
    options = option_parsing.resolve({**service.flags, **flags}, os.environ)
    async with AsyncExitStack() as cleanup:
        run_dir = cleanup.enter_context(closing(RunDir(options.dir, service.endpoint)))
        ours = [path.resolve() for path in (run_dir.real, registry(), options.snapshot_dir) if path]
        inputs = Inputs(command, service, os.environ, registry().resolve(), ours)
        cleanup.callback(inputs.close)
        await inputs.begin()
        gms = Gms(options.gms_socket, run_dir.gms_socket, options.hang_timeout)
        cleanup.push_async_callback(gms.stop)
        cleanup.push_async_callback(cancel, asyncio.create_task(gms.watch()))
        snapshots = None
        if options.snapshot_dir:
            arguments = service.engine_arguments
            snapshots = await SnapshotKeeper.open(inputs, arguments, options, run_dir, gms)
            cleanup.callback(snapshots.close)
        gateway = Gateway(service, options)
        replica = Replica(
            Launcher(inputs, plugin, service, options, run_dir, gms, snapshots), gateway
        )
        gateway.own_metrics = Metrics(replica).render
        _on_signal(replica.ended)
        if listen:
            await gateway.start()
        await replica.integrity.watch.start()
        cleanup.callback(replica.integrity.watch.close)
        listener = cleanup.enter_context(unix.listen_privately(run_dir.control_socket))
        serve = functools.partial(serve_connection, replica)
        cleanup.push_async_callback(cancel, asyncio.create_task(accept_forever(listener, serve)))
        reaper = reap_strays(lambda: [engine.tree.pid for engine in replica.engines.values()])
        cleanup.push_async_callback(cancel, asyncio.create_task(reaper))
        cleanup.push_async_callback(replica.stop)
        if listen:
            cleanup.push_async_callback(gateway.close)

        replica.report(events.Begun())
        await replica.ended.wait()
        replica.is_stopping = True
        if not replica.exit_status:
            await _drain(gateway, options.drain_timeout)
    if replica.exit_status:
        logger.error("%s", replica.ending)
    return replica.exit_status


def _on_signal(event: asyncio.Event) -> None:
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(signum, event.set)


async def _drain(gateway: Gateway, timeout: float) -> None:
    logger.info("stopping: requests have %g s to finish; a second signal ends them", timeout)
    hurry = asyncio.Event()
    _on_signal(hurry)
    await first_of(gateway.drain(timeout), hurry.wait())
