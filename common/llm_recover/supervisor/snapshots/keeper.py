"""A replica's snapshot: what it needs of the machine, and when it is no longer trusted."""

import logging
from collections.abc import Iterable, Sequence

from llm_recover.contract.status import SnapshotStatus
from llm_recover.errors import UnusableSnapshotError, UsageError
from llm_recover.options import Options
from llm_recover.snapshot import dependencies
from llm_recover.snapshot.choice import SnapshotChoice, Wanted
from llm_recover.snapshot.process import cuda
from llm_recover.snapshot.process.criu import Criu
from llm_recover.snapshot.process.sandbox import SCRATCH, Sandbox
from llm_recover.snapshot.store import SnapshotStore
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.snapshots.capture import CaptureJob
from llm_recover.supervisor.snapshots.restore import RestoreJob
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.supervisor.state.run_dir import RunDir

logger = logging.getLogger(__name__)

# Clones that may fail in a row. One from a snapshot that has worked more likely had bad luck.
_CHANCES_IF_UNPROVEN, _CHANCES_IF_PROVEN = 2, 6
_RETRY_SECONDS = (5, 15, 60, 300, 3600)


class SnapshotKeeper:
    def __init__(
        self, criu: Criu, choice: SnapshotChoice, inputs: Inputs, options: Options, gms: Gms
    ) -> None:
        self._criu, self._choice, self._inputs = criu, choice, inputs
        self._options, self._gms = options, gms
        self._capture: CaptureJob | None = None
        self._chances, self._setbacks = _CHANCES_IF_UNPROVEN, 0

    @classmethod
    async def open(
        cls, inputs: Inputs, arguments: Sequence[str], options: Options, run_dir: RunDir, gms: Gms
    ) -> "SnapshotKeeper":
        """Raises `UsageError`, with the remedy, unless snapshots can work here."""
        assert options.snapshot_dir is not None
        criu, gpus = await Criu.find(options.criu, run_dir.path), await cuda.describe_gpus()
        cuda.require_checkpoint_support(gpus)
        environment = inputs.environment
        needed = [*arguments, options.snapshot_dir, run_dir.real, inputs.store, *gms.sockets]
        _refuse_hidden([*needed, environment.get("HF_HOME"), environment.get("HF_HUB_CACHE")])
        facts = dependencies.facts(environment, arguments)
        if gpus.visible:
            facts["the GPU driver"] = gpus.driver
            facts["the room for shadows"] = f"{options.shadows or 1} x {options.shadow_memory}"
            facts["--recover-snapshot-multi-gpu"] = str(options.snapshot_multi_gpu)
        store = SnapshotStore(options.snapshot_dir, create=True)
        key = dependencies.key_of(inputs.command[0], arguments)
        choice = SnapshotChoice(
            store, Wanted(key, facts, gpus, inputs.hub_environment, inputs.ours)
        )
        await choice.choose()
        return cls(criu, choice, inputs, options, gms)

    @property
    def has_one(self) -> bool:
        return self._choice.current is not None

    def supports(self, baseline: Baseline) -> bool:
        return len(baseline.devices) <= 1 or self._options.snapshot_multi_gpu

    def new_sandbox(self) -> Sandbox:
        return Sandbox(self._criu.pasta)

    def status(self) -> SnapshotStatus:
        if self._choice.current:
            return SnapshotStatus("ready", str(self._choice.current.path), 0, 0)
        if self._capture:
            return SnapshotStatus("capturing", None, *self._capture.progress)
        return SnapshotStatus("none", None, 0, 0)

    async def capture(self, engine: EngineHandle, baseline: Baseline) -> None:
        self._capture = CaptureJob(
            self._criu, engine, baseline, self._inputs, self._gms, self._options
        )
        try:
            await self._capture.run(self._choice)
        finally:
            self._capture = None

    def interrupt_capture(self) -> None:
        if self._capture:
            self._capture.interrupt()

    def restorer(self, baseline: Baseline) -> RestoreJob:
        if self._choice.current is None:
            raise UnusableSnapshotError("the snapshot has been rejected")
        snapshot, gpus = self._choice.current, self._choice.wanted.gpus
        return RestoreJob(self._criu, snapshot, gpus, baseline, self._gms)

    def clone_worked(self) -> None:
        self._chances, self._setbacks = _CHANCES_IF_PROVEN, 0

    def clone_failed(self, reason: str) -> None:
        self._chances -= 1
        if not self._chances:
            self.reject(f"its clones keep failing, the last because {reason}")

    def reject(self, reason: str) -> None:
        self._chances = _CHANCES_IF_UNPROVEN
        self._choice.reject(reason)

    def next_delay(self) -> float:
        """Before another capture. Each takes the shadow away for a while."""
        self._setbacks += 1
        return _RETRY_SECONDS[min(self._setbacks, len(_RETRY_SECONDS)) - 1]

    def close(self) -> None:
        self._choice.close()


def _refuse_hidden(paths: Iterable[object]) -> None:
    for path in paths:
        if str(path).rpartition("=")[2].startswith(f"{SCRATCH.parent}/"):
            raise UsageError(
                f"with snapshots each engine has a {SCRATCH.parent} of its own, so it cannot see "
                f"{path}; move that elsewhere, for example to another tmpfs"
            )
