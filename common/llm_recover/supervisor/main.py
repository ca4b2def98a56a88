"""A replica's life, from its command line to its last process."""

import asyncio
import functools
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, closing

import uvloop

from llm_recover import options as option_parsing
from llm_recover.contract.plugin import plugin_for
from llm_recover.gateway.server import Gateway
from llm_recover.policy import events
from llm_recover.supervisor.control_socket import serve_connection
from llm_recover.supervisor.desk import LeadersDesk
from llm_recover.supervisor.engines.parent import Parent
from llm_recover.supervisor.follower.main import Follower
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.trust import Certificate, certificate_for
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.leader.door import Door
from llm_recover.supervisor.leader.membership import Membership
from llm_recover.supervisor.metrics import Metrics
from llm_recover.supervisor.orphans import adopt_orphans, reap_strays
from llm_recover.supervisor.replica import Replica
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.supervisor.state.run_dir import RunDir, registry
from llm_recover.supervisor.stop_signals import StopSignals, ignore_stop_signals
from llm_recover.supervisor.upkeep import Upkeep
from llm_recover.system import tasks, unix
from llm_recover.system.listener import Listener
from llm_recover.system.waiting import first_of

logger = logging.getLogger(__name__)


def supervise(command: Sequence[str], flags: Mapping[str, str], listen: bool = True) -> int:
    """Serve until told to stop or unable to go on. Returns the exit status."""
    unix.raise_descriptor_limit()
    adopt_orphans()
    status = uvloop.run(_run(command, flags, listen))
    ignore_stop_signals()
    return status


async def _run(command: Sequence[str], flags: Mapping[str, str], listen: bool) -> int:
    plugin = plugin_for(command)
    service = plugin.describe(command)
    options = option_parsing.resolve({**service.flags, **flags}, os.environ)
    service.check_snapshots(bool(options.snapshot_dir))
    hosts = service.hosts
    certificate = certificate_for(hosts, options.peer_certificate) if hosts else None
    has_port = hosts is None or hosts.seat.has_port
    async with AsyncExitStack() as cleanup:
        run_dir = cleanup.enter_context(closing(RunDir(options.dir, service.endpoint, has_port)))
        ours = [path.resolve() for path in (run_dir.real, registry(), options.snapshot_dir) if path]
        inputs = Inputs(command, service, os.environ, registry().resolve(), ours)
        cleanup.callback(inputs.close)
        await inputs.begin()
        upkeep = Upkeep(run_dir)
        gms = Gms(options, run_dir.gms_socket)
        cleanup.push_async_callback(gms.stop)
        _keep_running(cleanup, "watching GMS", gms.watch)
        _keep_running(cleanup, "watching the replica's files", upkeep.watch)
        snapshots = None
        if options.snapshot_dir:
            snapshots = await SnapshotKeeper.open(inputs, plugin, service, options, run_dir, gms)
            cleanup.push_async_callback(snapshots.close)
            await snapshots.choose()
        if not (snapshots and snapshots.rules.is_stored):
            service.check_engine()
        parent = None
        if options.fork and service.modules_to_import:
            parent = Parent(service.modules_to_import)
            cleanup.push_async_callback(parent.close)
        launcher = Launcher(
            inputs, plugin, service, options, run_dir, gms, snapshots, upkeep.mend, parent
        )
        if hosts and not hosts.seat.leads:
            return await Follower(launcher, certificate, upkeep).run()
        replica = Replica(launcher, Gateway(service, options))
        await _lead(cleanup, replica, certificate, upkeep, listen)
    if replica.exit_status:
        logger.error("%s", replica.ending)
    return replica.exit_status


async def _lead(
    cleanup: AsyncExitStack,
    replica: Replica,
    certificate: Certificate | None,
    upkeep: Upkeep,
    listen: bool,
) -> None:
    launcher = replica.launcher
    gateway = replica.gateway
    hosts = launcher.service.hosts
    cleanup.enter_context(tasks.on_fatal_error(lambda: _end_in_failure(replica)))
    membership = Membership(replica) if hosts else None  # before any other event
    gateway.own_metrics = Metrics(replica).render
    signals = StopSignals(replica.ended)
    if listen:
        await gateway.start()
    await replica.integrity.watch.start()
    cleanup.callback(replica.integrity.watch.close)
    await upkeep.mend()
    desk = LeadersDesk(replica)
    serve = functools.partial(serve_connection, desk)
    listener = Listener(launcher.run_dir.control_socket, serve)
    cleanup.push_async_callback(listener.close)
    engines = replica.engines.values()
    upkeep.cover(listener, engines)
    cleanup.callback(upkeep.uncover)
    reap = functools.partial(reap_strays, lambda: launcher.leaders(engines))
    _keep_running(cleanup, "reaping orphans", reap)
    cleanup.push_async_callback(lambda: replica.launcher.close())  # that of the last reload
    cleanup.push_async_callback(desk.close)
    cleanup.push_async_callback(replica.stop)
    cleanup.push_async_callback(replica.software.close)
    if hosts and membership:
        door = Door(hosts, certificate, membership.admit)
        await door.open()
        cleanup.push_async_callback(door.close)
        cleanup.push_async_callback(membership.dismiss_all)
        logger.info("waiting for the other hosts at %s", hosts.leader_address)
    if listen:
        cleanup.push_async_callback(gateway.close)

    replica.report(events.Begun())
    await replica.ended.wait()
    replica.begin_to_stop()
    if not replica.exit_status:
        await _drain(replica, signals.hurry)


def _keep_running(cleanup: AsyncExitStack, what: str, work: Callable[[], Awaitable[None]]) -> None:
    cleanup.push_async_callback(tasks.cancel, tasks.keep_running(what, work))


def _end_in_failure(replica: Replica) -> None:
    replica.exit_status = replica.exit_status or 1
    replica.ended.set()


async def _drain(replica: Replica, hurry: asyncio.Event) -> None:
    timeout = replica.launcher.options.drain_timeout
    logger.info("stopping: requests have %g s to finish; a second signal ends them", timeout)
    followers = replica.followers
    theirs = followers.ask(messages.FinishRequests(), followers.with_api)

    async def until_all_have_finished() -> None:
        await replica.gateway.drain(timeout)
        await theirs.of_those_left()

    await first_of(until_all_have_finished(), hurry.wait(), timeout=timeout)
