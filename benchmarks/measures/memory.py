"""What a primary and its parked shadow hold, by part. Sizes are in bytes."""

import re
import subprocess
import sys
import time

from benchmarks.measures.setup import Setup
from harness import engines
from harness.engines import Protected
from llm_recover.contract.status import EngineStatus
from llm_recover.system.device_usage import used_by_device
from llm_recover.system.units import GIB

Sizes = dict[str, int]

_GMS_MEMORY = "memfd:llm-recover "  # the weights and the KV cache
# How vLLM and SGLang log the GiB that their CUDA graphs took.
_GRAPHS = r"(?:Graph capturing finished .* took |Capture .*graph end\..*mem usage=)([\d.]+) G"
# Opens a CUDA context, prints a line, and keeps the context until its input closes.
_HOLD_CONTEXT = """
import sys
from llm_recover.memory import open_backend
open_backend(sys.argv[1]).synchronize()
print(flush=True)
sys.stdin.read()
"""


def anonymous_bytes(pid: int) -> int:
    return sum(region.anonymous for region in engines.regions(pid))


def share_bytes(pid: int) -> int:
    """Its proportional share of host memory, without the weights and the KV cache."""
    regions = engines.regions(pid)
    return sum(region.pss for region in regions if _GMS_MEMORY not in region.name)


def kv_bytes(engine: EngineStatus) -> int:
    """In host memory."""
    return sum(region.size for pid in engine.pids for region in engines.kv_regions(pid))


def used_by_gpu(setup: Setup) -> Sizes:
    """As `nvidia-smi` counts it."""
    if not setup.gpus:
        return {}
    return {gpu: used for gpu, used in used_by_device().items() if gpu in setup.gpus}


def by_part(setup: Setup, replica: Protected, without_shadow: Sizes) -> dict[str, Sizes]:
    """`without_shadow` is `used_by_gpu` from before the shadow started."""
    shadow = replica.wait_for("parked")
    primary = replica.wait_for("serving")
    parts = {"Primary, host": _on_host(primary), "Shadow, host": _on_host(shadow)}
    if setup.gpus:
        parts["Shadow, each GPU"] = _on_gpu(setup, replica, shadow, without_shadow)
    else:  # counted once, since the shadow maps the same pages
        parts["Primary, host"]["weights"] = replica.status().gms.committed_bytes
    return parts


def _on_host(engine: EngineStatus) -> Sizes:
    server, *others = engine.pids
    return {
        "API server's heap": share_bytes(server) - _share_of_files(server),
        "other heaps": sum(share_bytes(pid) - _share_of_files(pid) for pid in others),
        "its share of libraries": sum(map(_share_of_files, engine.pids)),
        "KV cache": kv_bytes(engine),
    }


def _share_of_files(pid: int) -> int:
    return sum(
        max(region.pss - region.anonymous, 0)
        for region in engines.regions(pid)
        if _GMS_MEMORY not in region.name
    )


def _on_gpu(setup: Setup, replica: Protected, shadow: EngineStatus, without_shadow: Sizes) -> Sizes:
    """On the GPU where the shadow takes the most."""
    time.sleep(2)
    added = {gpu: used - without_shadow[gpu] for gpu, used in used_by_gpu(setup).items()}
    gpu = max(added, key=lambda gpu: added[gpu])
    context = _context_bytes(setup, gpu)
    graphs = _logged_graph_bytes(replica, shadow)
    rest = added[gpu] - context - graphs
    return {"CUDA context": context, "CUDA graphs": graphs, "buffers and the rest": rest}


def _context_bytes(setup: Setup, gpu: str) -> int:
    before = used_by_gpu(setup)[gpu]
    with subprocess.Popen(
        [sys.executable, "-c", _HOLD_CONTEXT, gpu],
        env=setup.environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        return used_by_gpu(setup)[gpu] - before


def _logged_graph_bytes(replica: Protected, engine: EngineStatus) -> int:
    lines = [line for line in replica.log.splitlines() if line.startswith(f"[{engine.id}]")]
    logged = map(float, re.findall(_GRAPHS, "\n".join(lines)))
    return int(max(logged, default=0) * GIB)
