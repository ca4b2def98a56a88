"""SGLang's unmodified CUDA path with recovery, on the simulated GPU.

No kernel computes here, so this checks memory, weights and snapshots with a real model. The output
is compared in `test_parallel_cuda.py`.
"""

import json
import re

import pytest

from harness.checkpoints import assert_checkpoint_is_mapped_read_only
from harness.engines import SGLANG, Protected, gpu_environment, model_path
from harness.servers import wait_until
from harness.snapshots import snapshots_where_possible
from llm_recover.system.processes import inner_pid
from llm_recover.system.units import GIB, MIB
from tests.simulated_gpu import SimulatedGpu
from tests.support import streams

pytestmark = pytest.mark.engine

FLAGS = (
    *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
    *("--grammar-backend", "none", "--context-length", "1024", "--max-running-requests", "8"),
    *("--chunked-prefill-size", "256", "--mem-fraction-static", "0.85", "--sleep-on-idle"),
)


def writable_bytes(gpu, pid):
    return sum(mapping.size for mapping in gpu.mappings(pid) if mapping.access == "read-write")


def writable_bytes_left_by_the_load(gpu, pid):
    """An engine that loads keeps the allocator's segments in which it has private tensors.

    They are what is writable when its weights have become read-only, before any KV cache exists.
    """
    writable = {}
    has_committed = False
    for line in gpu._process_file("mappings", pid).decode().splitlines():
        address, size, access = line.split()
        if has_committed and access != "read":
            break
        if access == "read":
            has_committed = True
        writable[address] = int(size) if access == "read-write" else 0
    return sum(writable.values())


def test_it_loads_parks_and_is_promoted_with_the_checkpoints_weights(tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", 6 * GIB)
    snapshots = snapshots_where_possible(tmp_path / "snapshots")
    env = gpu_environment("sglang", gpu, **snapshots, DESCRIBE_PARAMETERS=tmp_path)

    with Protected(SGLANG, tmp_path, *FLAGS, env=env, via=SGLANG.supervisor) as replica:
        if snapshots:
            replica.wait_for_snapshot()
        shadow = SGLANG.workers(replica.wait_for("parked").pids)[0]
        primary = SGLANG.workers(replica.wait_for("serving").pids)[0]
        primary_kv = writable_bytes(gpu, primary) - writable_bytes_left_by_the_load(gpu, primary)
        used = gpu.used_bytes()
        assert re.search(r"Memory budget: weights .* of the KV cache given up", replica.log)
        assert primary_kv > gpu.memory_bytes / 2
        assert writable_bytes(gpu, shadow) == 0

        replica.kill_primary()
        assert replica.wait_for_recovery().path == "shadow"
        assert writable_bytes(gpu, shadow) == primary_kv
        response = replica.http.post("/v1/completions", json=replica.request("Hello", 4))
        assert response.json()["usage"]["completion_tokens"] == 4
        for stream in streams.unbroken_and_cut(replica):  # with the overlap scheduler
            assert len(streams.said(stream, "token_ids")) == 12
            assert streams.said(stream, "completion_tokens", None) == [12]
        parameters = json.loads((tmp_path / f"{inner_pid(shadow)}.json").read_text())
        assert_checkpoint_is_mapped_read_only(parameters, gpu.mappings(shadow), model_path())
        assert replica.wait_for("parked").started_from == ("snapshot" if snapshots else "gms")
        assert gpu.used_bytes() == pytest.approx(used, abs=64 * MIB)  # torch's caches differ
    wait_until(lambda: gpu.used_bytes() == 0)
