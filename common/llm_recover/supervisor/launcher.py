"""Brings an engine into being, from its command or from a snapshot."""

import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llm_recover.contract import control
from llm_recover.contract.flags import Identity
from llm_recover.contract.hosts import Rendezvous
from llm_recover.contract.plugin import EnginePlugin, Service
from llm_recover.errors import GmsError
from llm_recover.options import Options
from llm_recover.policy.actions import Start
from llm_recover.snapshot.process import sandbox
from llm_recover.supervisor.engines.handle import EngineHandle, Observer
from llm_recover.supervisor.engines.parent import Parent
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.supervisor.state.run_dir import RunDir
from llm_recover.system import scarcity

logger = logging.getLogger(__name__)

# Cleaning up after a killed engine is the resource tracker's job here, not a leak to warn of.
_QUIET_TRACKER = "ignore:resource_tracker:UserWarning"


@dataclass(frozen=True)
class Bond:
    """What all parts of one engine have in common, and no other engine has."""

    first_port: int = 0  # where they meet, if they are on several hosts
    seed: int = field(default_factory=lambda: secrets.randbits(32))
    secret: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)


@dataclass(frozen=True)
class Launcher:
    inputs: Inputs
    plugin: EnginePlugin
    service: Service
    options: Options
    run_dir: RunDir
    gms: Gms
    snapshots: SnapshotKeeper | None
    mend_files: Callable[[], Awaitable[None]] | None = None
    parent: Parent | None = None

    @property
    def host(self) -> str:
        """This one's name, if there are several."""
        return self.service.hosts.seat.name if self.service.hosts else ""

    @property
    def identity(self) -> Identity:
        return self.service.identity_in(self.inputs.environment)

    def leaders(self, engines: Iterable[EngineHandle]) -> list[int]:
        """Our children that are reaped only with their sessions."""
        pids = [engine.tree.pid for engine in engines]
        return [*pids, self.parent.pid] if self.parent else pids

    async def prepare(
        self, start: Start, baseline: Baseline, observer: Observer, bond: Bond
    ) -> EngineHandle:
        """Makes GMS ready for the engine, which has no process yet."""
        await scarcity.until_spare()
        if self.mend_files:
            await self.mend_files()
        await self.gms.ensure_running()
        weights = baseline.weights_on(self.host)
        match start.source:
            case "snapshot" if self.snapshots:
                await self.snapshots.restore_job(baseline).prepare()
            case "gms" if not await self.gms.has(weights):
                raise GmsError("GMS no longer holds the weights")
            case "cold":
                await scarcity.retry_in_thread(self.inputs.require_weights, weights)
                await self.gms.discard()
        namespaces = None
        if self.snapshots and (start.may_be_captured or start.source == "snapshot"):
            namespaces = await scarcity.retry_call(self.snapshots.new_sandbox)
        tree = await scarcity.retry_call(ProcessTree, start.engine, namespaces)
        assignment = self._assign(start, baseline, bond, self._scratch(start.engine, tree))
        return EngineHandle(assignment, start.source, tree, self.options.hang_timeout, observer)

    async def launch(self, start: Start, engine: EngineHandle, baseline: Baseline) -> None:
        if start.source == "snapshot":
            assert self.snapshots is not None
            await self.snapshots.restore_job(baseline).run(engine)
        else:
            await self._run_command(engine)

    async def keep_weights(self, baseline: Baseline) -> None:
        """Once an engine has loaded them."""
        try:
            await self.gms.hold(baseline.weights_on(self.host))
        except GmsError as error:
            logger.error("the weights will not outlive the engine: %s", error)

    async def close(self) -> None:
        """What belongs to its command alone."""
        if self.snapshots:
            await self.snapshots.close()
        self.inputs.close()

    async def _run_command(self, engine: EngineHandle) -> None:
        namespaces = engine.tree.sandbox
        scratch = self._scratch(engine.id, engine.tree)
        if namespaces:
            await namespaces.connect()
        else:
            scratch.mkdir(mode=0o700, exist_ok=True)
        warnings = [_QUIET_TRACKER, self.inputs.environment.get("PYTHONWARNINGS")]
        communicators = self.service.communicators_for(self.options.captures_several_gpus)
        command = [*self.inputs.command, *communicators.arguments]
        if self.snapshots and namespaces:
            command = self.snapshots.command_in_sandbox(command)
        environment = {
            **self.inputs.environment,
            "PATH": _with_programs_folder(self.inputs.environment, self.inputs.command[0]),
            **communicators.environment,
            **(sandbox.ENVIRONMENT if namespaces else {}),
            **self.plugin.environment(scratch, own_network=namespaces is not None),
            "PYTHONUNBUFFERED": "1",  # we end engines with SIGKILL, which flushes nothing
            "PYTHONWARNINGS": ",".join(filter(None, warnings)),
            control.ENGINE_VARIABLE: engine.id,
            control.SOCKET_VARIABLE: str(self.run_dir.control_socket),
        }
        if not await self._fork(engine.tree, command, environment, scratch):
            await scarcity.retry_call(engine.tree.run, command, environment)
        engine.watch_processes()
        logger.info("starting %s (pid %d)", engine.id, engine.tree.pid)

    async def _fork(
        self, tree: ProcessTree, command: list[str], environment: dict[str, str], scratch: Path
    ) -> bool:
        # An engine for a snapshot imports for itself: CRIU would store the shared pages of each
        # process, and they hold more than any one of them needs.
        if self.parent is None or tree.sandbox:
            return False
        own = [name for name, value in environment.items() if value.startswith(str(scratch))]
        own.append(control.ENGINE_VARIABLE)
        return await self.parent.fork(tree, command, environment, own)

    def _scratch(self, engine: str, tree: ProcessTree) -> Path:
        return sandbox.SCRATCH if tree.sandbox else self.run_dir.scratch(engine)

    def _assign(
        self, start: Start, baseline: Baseline, bond: Bond, scratch: Path
    ) -> control.Assignment:
        shadows = self.options.shadows
        if self.snapshots:
            shadows = max(shadows, 1)  # there must be room for one to capture
        rendezvous = None
        if hosts := self.service.hosts:
            rendezvous = Rendezvous(hosts.seat, hosts.leader_host, bond.first_port)
        return control.Assignment(
            engine=start.engine,
            http_socket=str(scratch / "http.sock"),
            endpoint=self.service.endpoint,
            gms_sockets=[str(path) for path in self.gms.sockets],
            timeout=self.options.start_timeout,
            shadows=shadows,
            shadow_memory=self.options.shadow_memory,
            plans=baseline.plans,
            reload_weights=start.source == "cold" and not start.is_first,
            run_loader=start.run_loader,
            beside_primary=start.beside_primary,
            keep_kv=self.options.keep_kv,
            seed=bond.seed,
            secret=bond.secret,
            canary=baseline.canary,
            rendezvous=rendezvous,
            is_candidate=start.is_candidate,
            typed_names=self.inputs.typed_names if start.source == "snapshot" else {},
        )


def _with_programs_folder(environment: Mapping[str, str], program: str) -> str:
    """Engines build kernels with their environment's `ninja`, which nobody may have activated."""
    search_path = environment.get("PATH", os.defpath)
    folder = str(Path(program).absolute().parent)
    if "/" not in program or folder in search_path.split(os.pathsep):
        return search_path
    return os.pathsep.join([folder, search_path])
