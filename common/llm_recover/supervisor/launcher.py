"""Brings an engine into being, from its command or from a snapshot."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from llm_recover.contract import control
from llm_recover.contract.plugin import EnginePlugin, Service
from llm_recover.errors import GmsError
from llm_recover.options import Options
from llm_recover.policy.actions import Start
from llm_recover.snapshot.process import sandbox
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.supervisor.state.run_dir import RunDir

logger = logging.getLogger(__name__)

# Cleaning up after a killed engine is the resource tracker's job here, not a leak to warn of.
_QUIET_TRACKER = "ignore:resource_tracker:UserWarning"


@dataclass(frozen=True)
class Launcher:
    inputs: Inputs
    plugin: EnginePlugin
    service: Service
    options: Options
    run_dir: RunDir
    gms: Gms
    snapshots: SnapshotKeeper | None

    async def start(
        self,
        start: Start,
        baseline: Baseline,
        make_engine: Callable[[control.Assignment, ProcessTree], EngineHandle],
    ) -> None:
        await self.gms.ensure_running()
        if start.source == "snapshot":
            assert self.snapshots is not None
            restore = self.snapshots.restorer(baseline)
            if not baseline.plans:
                await restore.inherit_baseline(self.inputs)
            tree = ProcessTree(start.engine, self.snapshots.new_sandbox())
            await restore.run(make_engine(self._assign(start, baseline, tree), tree))
            return
        if start.source == "cold":
            await asyncio.to_thread(self.inputs.require_weights, baseline.weights)
            await self.gms.discard()
        elif not await self.gms.has(baseline.weights):
            raise GmsError("GMS no longer holds the weights")
        # Only an engine that may be captured needs namespaces, and the first never is.
        box = None
        if self.snapshots and baseline.plans and self.snapshots.supports(baseline):
            box = self.snapshots.new_sandbox()
        tree = ProcessTree(start.engine, box)
        await self._run(make_engine(self._assign(start, baseline, tree), tree))

    async def _run(self, engine: EngineHandle) -> None:
        box = engine.tree.sandbox
        scratch = sandbox.SCRATCH if box else self.run_dir.scratch(engine.id)
        if box:
            await box.connect()
        else:
            scratch.mkdir(mode=0o700)
        warnings = [_QUIET_TRACKER, self.inputs.environment.get("PYTHONWARNINGS")]
        environment = {
            **self.inputs.environment,
            **(sandbox.ENVIRONMENT if box else {}),
            **self.plugin.environment(scratch, own_network=box is not None),
            "PYTHONUNBUFFERED": "1",  # we end engines with SIGKILL, which flushes nothing
            "PYTHONWARNINGS": ",".join(filter(None, warnings)),
            control.ENGINE_VARIABLE: engine.id,
            control.SOCKET_VARIABLE: str(self.run_dir.control_socket),
        }
        engine.tree.run(self.inputs.command, environment)
        engine.watch_processes()
        logger.info("starting %s (pid %d)", engine.id, engine.tree.pid)

    def _assign(self, start: Start, baseline: Baseline, tree: ProcessTree) -> control.Assignment:
        scratch = sandbox.SCRATCH if tree.sandbox else self.run_dir.scratch(start.engine)
        return control.Assignment(
            engine=start.engine,
            http_socket=str(scratch / "http.sock"),
            endpoint=self.service.endpoint,
            gms_sockets=[str(path) for path in self.gms.sockets],
            timeout=self.options.start_timeout,
            shadows=max(self.options.shadows, int(self.snapshots is not None)),  # one to capture
            shadow_memory=self.options.shadow_memory,
            plans=baseline.plans,
            reload_weights=start.source == "cold" and bool(baseline.plans),
            run_loader=start.run_loader,
            beside_primary=start.beside_primary,
            seed=secrets.randbits(32),
            canary=baseline.canary,
        )
