"""A test's handle on `tests.matrix.loaders.loads`."""

import json
import os
import select
import signal
import subprocess
from itertools import count
from types import SimpleNamespace

from harness.engines import gpu_environment
from harness.servers import ROOT, GmsServer
from llm_recover.system.units import GIB
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.cards import SMALL

_TIMEOUT = 600
_MEMORY = 6 * GIB


class Loader:
    def __init__(self, engine, directory, card=SMALL):
        self.engine, self.directory, self.numbers = engine, directory, count()
        self.gpu = SimulatedGpu(directory / "gpu", _MEMORY, card=card)
        major, minor = card.capability
        properties = {"name": card.name, "major": major, "minor": minor, "total_memory": _MEMORY}
        properties["multi_processor_count"] = card.multiprocessors
        # Without the variable, importing FlashInfer would start the driver before the fork.
        architecture = f"sm_{major}{minor}" + ("a" if major >= 9 else "")
        env = gpu_environment(engine, self.gpu, CUTE_DSL_ARCH=architecture)
        if engine == "sglang":
            env["TORCH_DIST_USE_NCCL2"] = "0"  # as its API server sets for the scheduler
            env["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"  # or loading would compile that kernel
        env["SIMULATED_CARD"] = json.dumps(properties)  # for `forking`
        self.gms = GmsServer(directory / "gms", env=env)
        self.process = subprocess.Popen(
            [
                ROOT / f".venv-{engine}" / "bin" / "python",
                "-m",
                "tests.matrix.loaders.loads",
                engine,
            ],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self):
        self.gms.__enter__()
        return self

    def __exit__(self, *error):
        with self.process:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.gms.__exit__(*error)

    def load(self, model, flags, run_loader=False, cache=False):
        """What the fork found in its models, and in `status` how it ended."""
        stem = self.directory / f"load{next(self.numbers)}"
        log, result = stem.with_suffix(".log"), stem.with_suffix(".json")
        job = {"arguments": [str(model), *flags], "gms": str(self.gms.socket)}
        job |= {"log": str(log), "result": str(result), "run_loader": run_loader, "cache": cache}
        self.gpu.reset_peak()
        before = self.gpu.used_bytes()
        self.process.stdin.write(json.dumps(job).encode() + b"\n")
        pid, status = self._answer(), self._answer()
        return SimpleNamespace(
            status=status,
            log=log.read_text(),
            mappings=self.gpu.mappings(pid),
            device_bytes=self.gpu.peak_bytes() - before,
            **({} if status else json.loads(result.read_text())),
        )

    def _answer(self):
        assert select.select([self.process.stdout], [], [], _TIMEOUT)[0], "the load hangs"
        return int(self.process.stdout.readline())
