"""SGLang's CUDA path keeps its KV cache, with graphs and the overlap scheduler.

The simulated GPU computes here, so a wrong byte would change a log-probability.
"""

import signal

import pytest

from harness.checkpoints import write_llama
from harness.engines import SGLANG, Protected, gpu_environment
from harness.servers import wait_until
from llm_recover.system.units import GIB
from tests.engines import kept_kv
from tests.engines.faults import signal_worker
from tests.simulated_gpu import SimulatedGpu

pytestmark = pytest.mark.engine

FLAGS = (
    *("--attention-backend", "triton", "--sampling-backend", "pytorch", "--dtype", "float32"),
    *("--grammar-backend", "none", "--sleep-on-idle", "--enable-cache-report"),
    *("--context-length", "1024", "--max-total-tokens", "8192", "--max-running-requests", "4"),
    *("--chunked-prefill-size", "256", "--disable-prefill-cuda-graph"),
    *("--mem-fraction-static", "0.7"),
)
PROMPT = kept_kv.prompt_of(300, seed=1)
TOKENS = 56
GRAPHS_BEFORE_THE_FAULT = 44  # one for each token, so a round of sealing lies among them


def kill(replica):
    replica.kill_primary()


def make_raise(replica):
    signal_worker(SGLANG, signal.SIGUSR1)(replica.wait_for("serving"))


def stream_through(fault, replica, gpu):
    """The scheduler stops in the middle of the answer, however slowly the client reads."""
    (primary,) = SGLANG.workers(replica.wait_for("serving").pids)
    stops_at = gpu.calls(primary)["cudaGraphLaunch"] + GRAPHS_BEFORE_THE_FAULT
    gpu.hang("cudaGraphLaunch", skip=GRAPHS_BEFORE_THE_FAULT, pid=primary)

    def strike():
        replica.wait_until(lambda: gpu.calls(primary)["cudaGraphLaunch"] > stops_at)
        fault(replica)
        gpu.clear_faults()

    return kept_kv.stream(replica, PROMPT, TOKENS, {1: strike}, **kept_kv.new_salt())


@pytest.mark.parametrize("fault", [kill, pytest.param(make_raise, marks=pytest.mark.long)])
def test_the_promoted_engine_reads_the_old_ones_bytes_and_allocates_none(fault, tmp_path):
    write_llama(tmp_path / "model")
    gpu = SimulatedGpu(tmp_path / "gpu", 6 * GIB, computes=True)
    options = {"model": tmp_path / "model", "env": gpu_environment("sglang", gpu)}
    with Protected(SGLANG, tmp_path, *FLAGS, via=SGLANG.supervisor, **options) as replica:
        replica.wait_for("serving")
        # The prompt then lies in the first slots, which the shadow writes as it warms up.
        replica.wait_until(lambda: replica.http.post("/flush_cache").is_success)
        unbroken = kept_kv.stream(replica, PROMPT, TOKENS)
        (shadow,) = SGLANG.workers(replica.wait_for("parked").pids)
        assert not [each for each in gpu.mappings(shadow) if each.access == "read-write"]
        while_parked = gpu.calls(shadow)

        kept_kv.assert_same_stream(stream_through(fault, replica, gpu), unbroken)
        recovery = replica.wait_for_recovery()
        assert recovery.kept_tokens >= 2 * len(PROMPT) + TOKENS - 1 + 8
        assert ("verify_kv" in recovery.phases) == (fault is make_raise)
        *said, usage = kept_kv.stream(replica, PROMPT, TOKENS)
        assert usage["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) - 1
        kept_kv.assert_same_stream((*said, unbroken[2]), unbroken)

        calls = gpu.calls(shadow)
        assert calls["cuMemCreate"] == while_parked["cuMemCreate"]
        assert calls["cudaGraphLaunch"] > while_parked["cudaGraphLaunch"] + TOKENS
    wait_until(lambda: gpu.used_bytes() == 0)
    assert "simulated GPU:" not in replica.log  # how it reports a misuse of the driver
