"""What a parked shadow holds, by part. Sizes are in bytes."""

import re
import subprocess
import sys
import time

from harness import engines
from llm_recover.system.device_usage import used_by_device
from llm_recover.system.units import GIB

_GRAPHS = r"(?:Graph capturing finished .* took |Capture .*graph end\..*mem usage=)([\d.]+) G"
_BARE_CONTEXT = (
    "import sys; from llm_recover.memory import open_backend; "
    "open_backend(sys.argv[1]).synchronize(); print(flush=True); sys.stdin.read()"
)


def on_devices(setup):
    """As `nvidia-smi` counts it, by GPU."""
    if not setup.gpus:
        return {}
    return {gpu: used for gpu, used in used_by_device().items() if gpu in setup.gpus}


def by_part(setup, replica, without_shadow):
    shadow, primary = replica.wait_for("parked"), replica.wait_for("serving")
    parts = {"Primary, host": _on_host(primary), "Shadow, host": _on_host(shadow)}
    if setup.gpus:
        parts["Shadow, each GPU"] = _on_gpu(setup, replica, shadow, without_shadow)
    else:  # a shadow maps the same pages
        parts["Primary, host"]["weights"] = replica.status().gms.committed_bytes
    return parts


def _on_host(engine):
    server, *others = regions = [engines.regions(pid) for pid in engine.pids]
    files = [r for process in regions for r in process if "memfd:llm-recover" not in r.name]
    return {
        "API server's heap": sum(region.anonymous for region in server),
        "other heaps": sum(region.anonymous for process in others for region in process),
        "its share of libraries": sum(max(r.pss - r.anonymous, 0) for r in files),
        "KV cache": sum(region.size for pid in engine.pids for region in engines.kv_regions(pid)),
    }


def _on_gpu(setup, replica, shadow, without_shadow):
    time.sleep(2)
    before = on_devices(setup)
    gpu = max(before, key=lambda gpu: before[gpu] - without_shadow[gpu])
    command, pipe = [sys.executable, "-c", _BARE_CONTEXT, gpu], subprocess.PIPE
    with subprocess.Popen(command, env=setup.environment(), stdin=pipe, stdout=pipe) as bare:
        bare.stdout.readline()
        context = on_devices(setup)[gpu] - before[gpu]
    lines = [line for line in replica.log.splitlines() if line.startswith(f"[{shadow.id}]")]
    logged = [float(found[1]) for line in lines if (found := re.search(_GRAPHS, line))]
    graphs = int(max(logged, default=0) * GIB)
    rest = before[gpu] - without_shadow[gpu] - context - graphs
    return {"CUDA context": context, "CUDA graphs": graphs, "buffers and the rest": rest}
