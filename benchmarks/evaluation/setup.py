"""One engine with one model on this machine, and the servers that can be made of it."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from harness.engines import EngineKind, Protected, Stock, cpu_environment
from harness.servers import environment
from harness.snapshots import snapshot_variables

_START_SECONDS = 3600


@dataclass(frozen=True)
class Setup:
    kind: EngineKind
    model: Path
    flags: tuple[str, ...]
    gpus: tuple[str, ...]  # UUIDs; none on a CPU
    directory: Path
    can_snapshot: bool
    cores: tuple[int, ...] = ()  # to confine its servers to

    def half(self, which):
        """A machine of its own for one of two replicas."""
        if self.gpus:
            size = len(self.gpus) // 2
            return replace(self, gpus=self.gpus[which * size :][:size])
        cores = sorted(os.sched_getaffinity(0))
        return replace(self, cores=tuple(cores[which::2]))

    @property
    def prefix(self):
        return ("taskset", "--cpu-list", ",".join(map(str, self.cores))) if self.cores else ()

    def environment(self, **extra):
        if self.gpus:
            return environment(CUDA_VISIBLE_DEVICES=",".join(self.gpus), **extra)
        return cpu_environment(**extra)

    def new_directory(self, name):
        self.directory.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.directory))

    def stock(self, *flags, port=None):
        options = {"model": self.model, "env": self.environment(), "via": self.prefix, "port": port}
        server = Stock(self.kind, self.new_directory("stock"), *self.flags, *flags, **options)
        server.timeout = _START_SECONDS
        return server

    def protected(self, shadows, snapshots):
        variables = snapshot_variables(self.directory / "snapshots") if snapshots else {}
        env = self.environment(LLM_RECOVER_SHADOWS=shadows, **variables)
        options = {"model": self.model, "env": env, "via": self.prefix + self.kind.supervisor}
        replica = Protected(self.kind, self.new_directory("replica"), *self.flags, **options)
        replica.timeout = _START_SECONDS
        return replica
