"""Both supported releases of vLLM with no flag for sizes or graphs, on a simulated H100."""

import json
from types import SimpleNamespace

import pytest

from harness.checkpoints import write_llama
from harness.engines import VLLM, Protected, gpu_environment
from harness.servers import ROOT
from llm_recover.system.units import MIB
from tests.engines.cuda.test_vllm_cuda import (
    ask_worker,
    fail_over,
    shadow_budget,
    tokens,
    worker_pid,
)
from tests.simulated_gpu import H100, SimulatedGpu
from tests.support import streams

pytestmark = pytest.mark.engine

STEP_TOKENS, CONTEXT_TOKENS, BLOCK = 8192, 32768, 64
CONTEXT_BYTES = 512 * MIB


@pytest.fixture(
    scope="module", params=["vllm", pytest.param("vllm-previous", marks=pytest.mark.long)]
)
def started(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    model, venv = directory / "model", ROOT / f".venv-{request.param}"
    write_llama(model, hidden=512, intermediate=4096)
    config = json.loads((model / "config.json").read_text())
    config["max_position_embeddings"] = CONTEXT_TOKENS
    (model / "config.json").write_text(json.dumps(config))
    gpu = SimulatedGpu(directory / "gpu", card=H100, context_bytes=CONTEXT_BYTES)
    env = gpu_environment("vllm", gpu, VLLM_SERVER_DEV_MODE=1, VLLM_WORKER_MULTIPROC_METHOD="fork")
    env["KV_GRAPH"] = "1"
    options = {"model": model, "env": env, "venv": venv}
    options["via"] = venv / "bin" / "llm-recover", "serve", "--"
    with Protected(VLLM, directory, *VLLM.fault_flags, **options) as replica:
        replica.gpu = gpu
        replica.wait_for("serving")
        # The shadow takes seconds to import torch, so it has nothing on the device yet.
        primary_bytes = gpu.used_bytes()
        gpu.reset_peak()
        written_kv = ask_worker(replica, "write_kv")
        replica.wait_for("parked")
        yield SimpleNamespace(
            replica=replica,
            written_kv=written_kv,
            parked_bytes=gpu.used_bytes() - primary_bytes,
            peak_bytes=gpu.peak_bytes() - primary_bytes,
        )
    assert "simulated GPU:" not in replica.log


def test_the_budget_is_near_what_a_shadow_uses(started, record_property):
    budget = shadow_budget(started.replica)
    record_property(
        "figure",
        f"a vLLM shadow at default sizes: budget {budget / MIB:.0f} MiB, "
        f"peak {started.peak_bytes / MIB:.0f} MiB, parked {started.parked_bytes / MIB:.0f} MiB",
    )
    assert started.peak_bytes <= budget <= 1.25 * started.peak_bytes


def test_a_shadow_has_run_the_first_engines_steps_and_takes_over_its_kv_cache(started):
    replica = started.replica
    steps, expected = ask_worker(replica, "describe_steps"), tokens(replica)
    assert max(step_tokens for _, step_tokens in steps) == STEP_TOKENS
    long_prompt = list(range(5, 2 * STEP_TOKENS))
    long_answer = replica.complete(long_prompt, 2, return_token_ids=True)["token_ids"]
    shadow = worker_pid(replica.wait_for("parked"))
    launches = replica.gpu.calls(shadow).get("cudaGraphLaunch", 0)
    assert ask_worker(replica, "read_kv") == started.written_kv
    weight_slabs = replica.gpu.mappings(shadow)
    assert replica.gpu.calls(shadow)["cuMemImportFromShareableHandle"] == len(weight_slabs)

    used_bytes = replica.gpu.used_bytes()
    replica.gpu.reset_peak()
    calls = fail_over(replica, expected)
    assert (calls["cuMemCreate"], replica.gpu.peak_bytes()) == (0, used_bytes)
    assert replica.status().recoveries[0].kept_tokens >= len(long_prompt) - BLOCK
    assert ask_worker(replica, "read_kv") == started.written_kv
    assert replica.gpu.calls(shadow)["cudaGraphLaunch"] > launches
    assert ask_worker(replica, "describe_steps") == steps
    assert replica.complete(long_prompt, 2, return_token_ids=True)["token_ids"] == long_answer
    streams.assert_same_meaning(*streams.unbroken_and_cut(replica))
