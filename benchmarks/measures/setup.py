"""One engine with one model on this machine, and the servers that can be made of it."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from harness.engines import EngineKind, Protected, Stock, cpu_environment
from harness.servers import environment
from harness.snapshots import snapshot_variables

START_TIMEOUT_SECONDS = 3600  # enough for a large model on GPUs


@dataclass(frozen=True)
class Setup:
    kind: EngineKind
    model: Path
    flags: tuple[str, ...]
    directory: Path
    can_snapshot: bool
    gpus: tuple[str, ...] = ()  # UUIDs; none on a CPU
    cores: tuple[int, ...] = ()  # to confine its servers to

    @property
    def snapshot_directory(self) -> Path:
        return self.directory / "snapshots"

    def with_flags(self, *flags: str) -> "Setup":
        return replace(self, flags=(*self.flags, *flags))

    def half(self, which: int) -> "Setup":
        """Half of the GPUs or cores, for one of two replicas. `which` is 0 or 1."""
        if self.gpus:
            size = len(self.gpus) // 2
            return replace(self, gpus=self.gpus[which * size : (which + 1) * size])
        cores = sorted(os.sched_getaffinity(0))
        return replace(self, cores=tuple(cores[which::2]))

    def environment(self, **extra: object) -> dict[str, str]:
        if self.gpus:
            return environment(CUDA_VISIBLE_DEVICES=",".join(self.gpus), **extra)
        return cpu_environment(**extra)

    def new_directory(self, name: str) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.directory))

    def stock(self, port: int | None = None) -> Stock:
        server = Stock(
            self.kind,
            self.new_directory("stock"),
            *self.flags,
            model=self.model,
            env=self.environment(),
            via=self._confinement(),
            port=port,
        )
        server.timeout = START_TIMEOUT_SECONDS
        return server

    def protected(self, *, shadows: int, snapshots: bool, by_flag: bool = False) -> Protected:
        """Started by `llm-recover serve`, or with `by_flag` by the engine's own command."""
        variables = snapshot_variables(self.snapshot_directory) if snapshots else {}
        switch = self.kind.switch if by_flag else ()
        supervisor = () if by_flag else self.kind.supervisor
        replica = Protected(
            self.kind,
            self.new_directory("replica"),
            *self.flags,
            *switch,
            model=self.model,
            env=self.environment(LLM_RECOVER_SHADOWS=shadows, **variables),
            via=(*self._confinement(), *supervisor),
        )
        replica.timeout = START_TIMEOUT_SECONDS
        return replica

    def _confinement(self) -> tuple[str, ...]:
        if not self.cores:
            return ()
        return "taskset", "--cpu-list", ",".join(map(str, self.cores))
