"""A replica's snapshot: what it needs of the machine, and the jobs that take and restore it."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from llm_recover.contract.plugin import EnginePlugin, Service
from llm_recover.contract.status import SnapshotStatus
from llm_recover.errors import RecoverError, UsageError
from llm_recover.options import Options
from llm_recover.policy import SnapshotRules, events
from llm_recover.policy.events import CaptureOutcome
from llm_recover.snapshot import dependencies
from llm_recover.snapshot.choice import SnapshotChoice, Wanted
from llm_recover.snapshot.process import cuda, job
from llm_recover.snapshot.process.criu import Criu
from llm_recover.snapshot.process.sandbox import ENVIRONMENT, SCRATCH, Sandbox
from llm_recover.snapshot.relocation import Whereabouts
from llm_recover.snapshot.store import SnapshotStore
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.snapshots.capture import (
    CaptureJob,
    CorruptWeightsError,
    HoldsSettingsError,
    InterruptedCaptureError,
)
from llm_recover.supervisor.snapshots.plain_images import PlainImages
from llm_recover.supervisor.snapshots.restore import RestoreJob
from llm_recover.supervisor.snapshots.tools import SnapshotTools
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.supervisor.state.run_dir import RunDir

logger = logging.getLogger(__name__)

_OUTCOMES: dict[type[Exception], CaptureOutcome] = {
    InterruptedCaptureError: CaptureOutcome.GAVE_WAY,
    HoldsSettingsError: CaptureOutcome.HOLDS_SETTINGS,
    CorruptWeightsError: CaptureOutcome.WEIGHTS_DIFFER,
}


class SnapshotKeeper:
    def __init__(self, tools: SnapshotTools, choice: SnapshotChoice, plain: PlainImages) -> None:
        self._plain = plain
        self._tools = tools
        self._choice = choice
        self._capture: CaptureJob | None = None

    @classmethod
    async def open(
        cls,
        inputs: Inputs,
        plugin: EnginePlugin,
        service: Service,
        options: Options,
        run_dir: RunDir,
        gms: Gms,
    ) -> "SnapshotKeeper":
        """Raises `UsageError`, with the remedy, unless snapshots can work here."""
        assert options.snapshot_dir is not None
        criu = await Criu.find(options.criu, run_dir.real)  # its link may be removed at any time
        gpus = await cuda.describe_gpus()
        cuda.require_checkpoint_support(gpus)
        environment = inputs.environment
        communicators = service.communicators_for(options.captures_several_gpus)
        needs_job = communicators.needs_job and bool(gpus.visible)
        if needs_job:
            cuda.require_job_support(gpus, environment.get("PATH"))
        arguments = service.engine_arguments
        needed = [*arguments, options.snapshot_dir, run_dir.real, inputs.store, *gms.sockets]
        _refuse_hidden([*needed, environment.get("HF_HOME"), environment.get("HF_HUB_CACHE")])
        # What we override does not count: an engine never sees the pod's own address, for one.
        overrides = {**ENVIRONMENT, **plugin.environment(SCRATCH, own_network=True)}
        facts = dependencies.facts(environment | overrides, arguments)
        facts["the folder of pinned inputs"] = str(inputs.store)
        if communicators.environment:
            facts["--recover-snapshot-multi-gpu"] = "on"
        if gpus.visible:
            facts["the GPU driver"] = gpus.driver
            facts["the room for shadows"] = f"{options.shadows or 1} x {options.shadow_memory}"
        store = SnapshotStore(options.snapshot_dir, create=True)
        key = dependencies.key_of(inputs.command[0], service)
        where = Whereabouts(inputs.ours, hub_environment=inputs.hub_environment)
        wanted = Wanted(key, facts, gpus, where, dependencies.movable_folders(service))
        choice = SnapshotChoice(store, wanted, options.snapshot_limit)
        tools = SnapshotTools(criu, inputs, options, gms, run_dir.control_socket, needs_job)
        return cls(tools, choice, PlainImages(run_dir.real))

    async def choose(self) -> None:
        """At a replica's start. That of a reload has no snapshot until it takes one."""
        await self._choice.choose()

    @property
    def rules(self) -> SnapshotRules:
        return SnapshotRules(
            is_enabled=True,
            on_several_gpus=self._tools.options.snapshot_multi_gpu,
            is_stored=self._choice.current is not None,
        )

    def new_sandbox(self) -> Sandbox:
        return Sandbox(self._tools.criu.pasta)

    def command_in_sandbox(self, command: list[str]) -> list[str]:
        return job.wrap(command, SCRATCH) if self._tools.needs_job else command

    def status(self) -> SnapshotStatus:
        if self._choice.current:
            return SnapshotStatus("ready", str(self._choice.current.path), 0, 0)
        if self._capture:
            return SnapshotStatus("capturing", None, *self._capture.progress)
        return SnapshotStatus("none", None, 0, 0)

    async def capture(
        self, engine: EngineHandle, baseline: Baseline, report: Callable[[events.Event], None]
    ) -> None:
        self._capture = CaptureJob(self._tools, engine, baseline)
        outcome = CaptureOutcome.ENGINE_DIED
        reason = ""
        try:
            await self._capture.run(self._choice)
        except (RecoverError, OSError) as error:
            outcome = _OUTCOMES.get(type(error), CaptureOutcome.FAILED)
            reason = str(error).partition("\n")[0]
            if outcome is CaptureOutcome.GAVE_WAY:
                logger.info("the capture of %s gave way to a recovery", engine.id)
        finally:  # also when cancelled, because the engine was killed
            self._capture = None
            if self._choice.current:
                outcome = CaptureOutcome.SAVED
                self.unpack(report)
            if engine.is_ready:  # in case it never was suspended
                report(events.Ready(engine.id))
            report(events.CaptureEnded(engine.id, outcome, reason))

    def interrupt_capture(self) -> None:
        if self._capture:
            self._capture.interrupt()

    def restore_job(self, baseline: Baseline) -> RestoreJob:
        return RestoreJob(self._tools, self._choice, self._plain, baseline)

    def unpack(self, report: Callable[[events.Event], None]) -> None:
        """In the background, unless that is done. Call it when no recovery would be slowed."""
        if snapshot := self._choice.current:
            self._plain.begin(snapshot, lambda reason: report(events.SnapshotDamaged(reason)))

    def reject(self, reason: str) -> None:
        self._plain.drop()
        self._choice.reject(reason)

    async def retire(self, reason: str) -> None:
        """No later start restores its snapshot."""
        await self._plain.close()
        await asyncio.to_thread(self._choice.retire, reason)

    async def close(self) -> None:
        await self._plain.close()
        self._choice.close()


def _refuse_hidden(paths: Iterable[object]) -> None:
    for path in paths:
        if str(path).rpartition("=")[2].startswith(f"{SCRATCH.parent}/"):
            raise UsageError(
                f"with snapshots each engine has a {SCRATCH.parent} of its own, so it cannot see "
                f"{path}; move that elsewhere, for example to another tmpfs"
            )
