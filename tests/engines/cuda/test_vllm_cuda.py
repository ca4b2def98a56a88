"""vLLM's unmodified CUDA worker with recovery, on the simulated GPU.

There a token is a hash of the weights that the step used, so a wrong mapping changes it.
"""

import os
import re
import shutil
import signal
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from harness.checkpoints import assert_checkpoint_is_mapped_read_only, checkpoint_sizes, write_llama
from harness.engines import VLLM, Protected, Stock, model_path
from harness.servers import GmsServer, environment, kill_engine, wait_until
from harness.snapshots import snapshots_where_possible
from llm_recover.system.units import GIB, MIB
from tests.engines import kept_kv
from tests.matrix.checkpoints import write_mla
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.cards import H100, SMALL
from tests.support import streams

pytestmark = [pytest.mark.engine, pytest.mark.long]

DEVICE_BYTES = 10 * GIB
FLAGS = (
    *("--max-model-len", "1024", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
    *VLLM.fault_flags,
)
GRAPHS = ("--compilation-config", '{"cudagraph_capture_sizes": [1, 8]}')
# For an MLA model FlashInfer would build that kernel, which needs a whole CUDA toolkit.
PLAIN_ROPE = ("--compilation-config", '{"custom_ops": ["all", "-rotary_embedding"]}')
# So would its attention over an FP8 cache. Triton's needs a card newer than the A100.
FP8_CACHE = ("--kv-cache-dtype", "fp8", "--attention-backend", "TRITON_ATTN")


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """Over half of the device."""
    directory = tmp_path_factory.mktemp("large")
    size = write_llama(directory, layers=12, hidden=2048, intermediate=34816)
    assert size > DEVICE_BYTES / 2
    yield directory
    shutil.rmtree(directory)


def start(server_class, gpu, directory, *flags, model=None, **variables):
    env = environment(**gpu.env, NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, HF_HUB_OFFLINE=1)
    # A forked engine core starts ten seconds sooner. The test with graphs uses the default.
    env |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork", **variables}
    via = {"via": VLLM.supervisor} if server_class is Protected else {}
    return server_class(VLLM, directory, *FLAGS, *flags, model=model, env=env, **via)


@contextmanager
def protected(directory, *flags, model=None, device_bytes=DEVICE_BYTES, card=SMALL, **variables):
    gpu = SimulatedGpu(directory / "gpu", device_bytes, card=card)
    with start(Protected, gpu, directory, *flags, model=model, **variables) as replica:
        replica.gpu = gpu
        yield replica
    gpu.set_reclaim_delay(0)
    wait_until(lambda: gpu.used_bytes() == 0)
    assert "simulated GPU:" not in replica.log  # how it reports a misuse of the driver


def ask_worker(replica, method):
    response = replica.http.post("/collective_rpc", json={"method": method})
    return response.raise_for_status().json()["results"][0]


def tokens(server):
    return server.complete("The capital of France is", 6, return_token_ids=True)["token_ids"]


def shadow_budget(replica):
    number, unit = re.search(r"shadow\(s\) of (\S+) (\w+) each", replica.log).groups()
    return float(number) * {"MiB": MIB, "GiB": GIB}[unit]


def worker_pid(engine):
    return engine.pids[1]  # with one GPU the worker lives in the engine core


def fail_over(replica, expected_tokens, path="shadow"):
    """Returns the driver calls that the promotion made."""
    shadow, earlier = replica.wait_for("parked"), len(replica.status().recoveries)
    before = Counter(replica.gpu.calls(worker_pid(shadow)))
    replica.kill_primary()
    assert replica.wait_for_recovery(earlier + 1).path == path
    calls = Counter(replica.gpu.calls(worker_pid(shadow))) - before
    assert tokens(replica) == expected_tokens
    return calls


def check_first_failover(replica):
    shadow = replica.wait_for("parked")
    expected, memory = tokens(replica), ask_worker(replica, "describe_memory")
    assert memory["kv_bytes"] > replica.gpu.memory_bytes - replica.gpu.used_bytes()
    assert {mapping.access for mapping in replica.gpu.mappings(worker_pid(shadow))} == {"read"}
    assert re.search(r"Memory budget: weights .* of the KV cache given up", replica.log)
    calls = fail_over(replica, expected)
    assert ask_worker(replica, "describe_memory") == memory
    streams.assert_same_meaning(*streams.unbroken_and_cut(replica))
    assert not calls["cuMemCreate"]
    calls = {name: count for name, count in calls.items() if re.match("cuMem|.*Launch", name)}
    replica.wait_for("parked")
    used = replica.gpu.used_bytes()
    return SimpleNamespace(tokens=expected, used=used, blocks=memory["blocks"], calls=calls)


@pytest.fixture(scope="module")
def with_graphs(large_model, tmp_path_factory):
    """What a failover with CUDA graphs and a limit on the utilisation showed."""
    flags = *GRAPHS, "--gpu-memory-utilization", "0.8"
    spawn = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    directory = tmp_path_factory.mktemp("graphs")
    with protected(directory, *flags, model=large_model, **spawn) as replica:
        gpu = replica.gpu
        replica.wait_for("parked")
        used_at_first = gpu.used_bytes()
        # A tenant takes the share that the limit leaves, where a second KV cache would fit.
        with gpu.hold(DEVICE_BYTES - used_at_first - GIB):
            seen = check_first_failover(replica)
        # As in stock vLLM, the limit does not count the primary's context.
        seen.charged_bytes = used_at_first - gpu.context_bytes
        seen.graph_launches = gpu.calls(worker_pid(replica.wait_for("serving")))["cudaGraphLaunch"]
    return seen


def test_with_cuda_graphs_and_a_utilisation_limit(with_graphs):
    assert with_graphs.charged_bytes <= 0.8 * DEVICE_BYTES
    assert with_graphs.graph_launches > 0


@pytest.fixture(scope="class")
def replica(large_model, tmp_path_factory):
    flags = "--enforce-eager", *kept_kv.FLAGS["vllm"]
    with protected(tmp_path_factory.mktemp("eager"), *flags, model=large_model) as eager:
        yield eager


@pytest.fixture(scope="class")
def first(replica):
    return check_first_failover(replica)


class TestEager:
    @pytest.mark.usefixtures("first")
    def test_a_readers_parameters_are_the_checkpoints_and_read_only(self, replica, large_model):
        serving = replica.wait_for("serving")
        assert serving.started_from == "gms"
        mappings = replica.gpu.mappings(worker_pid(serving))
        parameters = ask_worker(replica, "describe_parameters")
        assert_checkpoint_is_mapped_read_only(parameters, mappings, large_model)

    def test_driver_calls_in_a_promotion_do_not_grow_with_the_block_count(
        self, with_graphs, first, record_property
    ):
        calls = {seen.blocks: seen.calls for seen in (with_graphs, first)}
        record_property("figure", f"driver calls in a promotion, by KV blocks: {calls}")
        assert with_graphs.blocks != first.blocks
        assert with_graphs.calls == first.calls

    def test_promotion_waits_for_the_dead_context_and_then_keeps_the_cache(self, replica, first):
        replica.gpu.set_reclaim_delay(4)
        with kept_kv.an_idle_prompt_is_kept(replica):
            fail_over(replica, first.tokens)
        replica.gpu.set_reclaim_delay(0)
        assert replica.status().recoveries[-1].phases["fence"] > 3

    def test_a_broken_promotion_falls_to_the_gms_rung(self, replica, first):
        shadow = replica.wait_for("parked")
        replica.gpu.fail("cuMemSetAccess", error=800, skip=2, pid=worker_pid(shadow))
        fail_over(replica, first.tokens, path="gms")

    def test_the_primary_dies_while_a_shadow_starts(self, replica, first):
        shadow = replica.wait_until(
            lambda: [e for e in replica.engines("starting") if len(e.pids) > 1], replica.timeout
        )[0]
        replica.wait_until(lambda: replica.gpu.mappings(worker_pid(shadow)), replica.timeout)
        os.kill(worker_pid(shadow), signal.SIGSTOP)  # it must not park first
        replica.kill_primary()
        replica.wait_until(lambda: replica.status().state == "recovering")
        os.kill(worker_pid(shadow), signal.SIGCONT)
        assert tokens(replica) == first.tokens
        assert replica.wait_for("serving").id == shadow.id

    def test_five_failovers_leak_no_device_memory(self, replica, first):
        for _ in range(5 - len(replica.status().recoveries)):
            fail_over(replica, first.tokens)
        replica.wait_for("parked")
        assert replica.gpu.used_bytes() == first.used

    def test_a_shadow_without_room_is_an_alert_and_the_primary_serves_on(self, replica, first):
        gpu, shadow = replica.gpu, replica.wait_for("parked")
        kill_engine(shadow)
        replica.wait_for("starting")
        with gpu.hold(gpu.memory_bytes - gpu.used_bytes() - gpu.context_bytes - 2 * MIB):
            assert "no shadow could be prepared" in replica.wait_for_alert()
            assert tokens(replica) == first.tokens
        replica.wait_for_log("out of memory")


def test_a_fixed_kv_size_is_kept_and_the_output_is_stock_also_from_a_clone(tmp_path, request):
    flags = "--enforce-eager", "--num-gpu-blocks-override", "700"
    with start(Stock, SimulatedGpu(tmp_path / "other"), tmp_path / "stock", *flags) as stock:
        expected = tokens(stock.wait_until_up())
    snapshots = snapshots_where_possible(tmp_path / "snapshots")
    with protected(tmp_path, *flags, device_bytes=3 * GIB, **snapshots) as replica:
        replica.wait_for("serving")
        assert tokens(replica) == expected
        if snapshots:
            replica.wait_for_snapshot()
        fail_over(replica, expected)
        request.getfixturevalue("criu")
        assert replica.wait_for("parked").started_from == "snapshot"
        fail_over(replica, expected)
        assert ask_worker(replica, "describe_memory")["blocks"] == 700


def test_without_keep_kv_a_promotion_waits_and_retries_until_it_has_pages_of_its_own(tmp_path):
    with protected(tmp_path, "--enforce-eager", LLM_RECOVER_KEEP_KV="0") as replica:
        shadow, expected = replica.wait_for("parked"), tokens(replica)
        replica.gpu.set_reclaim_delay(5)
        replica.gpu.fail("cuMemCreate", skip=5, pid=worker_pid(shadow))
        assert fail_over(replica, expected)["cuMemUnmap"] >= 5
        recovery = replica.wait_for_recovery()
        assert recovery.phases["back_kv"] > 4
        assert (recovery.kept_tokens, recovery.why_none_kept) == (0, "keep-kv is off")


@pytest.mark.parametrize(
    ("write", "flags", "card"),
    # The weights are not quantised: repacking them needs kernels that the simulated GPU lacks.
    [(write_mla, PLAIN_ROPE, SMALL), (write_llama, FP8_CACHE, H100)],
    ids=["mla", "fp8"],
)
def test_other_kinds_of_kv_cache_are_kept_also_after_an_exception(write, flags, card, tmp_path):
    write(model := tmp_path / "model")
    flags += "--enforce-eager", *kept_kv.FLAGS["vllm"]
    with protected(tmp_path, *flags, model=model, card=card) as replica:
        replica.wait_for("parked")
        with kept_kv.an_idle_prompt_is_kept(replica):
            expected = tokens(replica)
            os.kill(worker_pid(replica.wait_for("serving")), signal.SIGUSR1)
            assert tokens(replica) == expected
        assert "verify_kv" in replica.wait_for_recovery().phases


@pytest.mark.parametrize("layout", ["-tp 2 -dcp 2", "-pcp 2"], ids=["decode", "prefill"])
def test_context_parallelism_keeps_its_cache_and_its_output(layout, tmp_path):
    write_mla(model := tmp_path / "model")
    flags = *layout.split(), "--enforce-eager", *PLAIN_ROPE, *kept_kv.FLAGS["vllm"]
    with protected(tmp_path, *flags, model=model, device_bytes=4 * GIB) as replica:
        replica.wait_for("parked")
        with kept_kv.an_idle_prompt_is_kept(replica):
            expected = tokens(replica)
            os.kill(VLLM.workers(replica.wait_for("serving").pids)[1], signal.SIGKILL)
            assert tokens(replica) == expected
        assert replica.wait_for_recovery().path == "shadow"


def test_weights_that_were_already_resident_are_counted_once(tmp_path):
    gpu, blocks = SimulatedGpu(tmp_path / "gpu", 4 * GIB), {}
    flags = "--enforce-eager", "--gpu-memory-utilization", "0.4", "--recover-shadows", "0"
    with GmsServer(tmp_path / "gms", env=environment(**gpu.env)) as gms:
        shared = {"LLM_RECOVER_GMS_SOCKET": str(gms.socket)}
        for _ in range(2):
            with start(Protected, gpu, tmp_path, *flags, **shared) as replica:
                source = replica.wait_for("serving").started_from
                blocks[source] = ask_worker(replica, "describe_memory")["blocks"]
    assert blocks["gms"] == pytest.approx(blocks["cold"], rel=0.05)  # the weights are 20% of it


def test_on_an_integrated_gpu_the_page_cache_is_not_charged_to_a_shadow(tmp_path):
    gpu, page_cache = SimulatedGpu(tmp_path / "gpu", DEVICE_BYTES, integrated=True), 3 * GIB
    flags = "--enforce-eager", "--gpu-memory-utilization", "0.5"
    with (
        gpu.hold(page_cache),
        start(Protected, gpu, tmp_path, *flags, PAGE_CACHE_BYTES=str(page_cache)) as replica,
    ):
        replica.gpu = gpu
        replica.wait_for("serving")
        assert shadow_budget(replica) < GIB
        fail_over(replica, tokens(replica))


def test_a_shadow_is_held_to_its_budget(tmp_path):
    with protected(tmp_path, "--enforce-eager", "--recover-shadow-memory", "275MiB") as replica:
        replica.wait_for("serving")
        assert "no shadow could be prepared" in replica.wait_for_alert()
        assert re.search(r"out of memory.* allowed", replica.wait_for_log(" allowed"))
        assert tokens(replica)


def test_if_no_shadow_fits_the_message_has_the_numbers_and_the_flags(tmp_path):
    with protected(tmp_path, "--enforce-eager", "--recover-shadow-memory", "9GiB") as replica:
        assert replica.process.wait(replica.timeout) != 0
    assert re.search(r"no shadow fits .* \d+ MiB of weights .* 1 x 9\.00 GiB", replica.log)
    assert "--recover-shadows" in replica.log


def test_weights_that_do_not_fit_fail_once(large_model, tmp_path):
    with protected(tmp_path, "--enforce-eager", model=large_model, device_bytes=GIB) as replica:
        assert replica.process.wait(replica.timeout) != 0
    assert "out of memory" in replica.log
    assert "starting e2" not in replica.log


@pytest.mark.parametrize("size", ["small", "large"])
def test_loading_peaks_near_stock_and_commits_little_more_than_the_weights(
    size, large_model, tmp_path, record_property
):
    model, peaks = large_model if size == "large" else model_path(), {}
    for server_class in (Stock, Protected):
        gpu = SimulatedGpu(tmp_path / server_class.__name__, DEVICE_BYTES)
        variables = {"EXIT_AFTER_LOADING": "1"}
        with start(server_class, gpu, tmp_path, "--enforce-eager", model=model, **variables) as s:
            s.process.wait(600)
        assert "Model loading took" in s.log
        peaks[server_class] = gpu.peak_bytes()
        assert gpu.used_bytes() == 0
    number, unit = re.search(r"Published (\S+) (\w+) of weights", s.log).groups()
    committed, sizes = float(number) * {"MiB": MIB, "GiB": GIB}[unit], checkpoint_sizes(model)
    record_property(
        "figure",
        f"{sum(sizes) / MIB:.0f} MiB of weights: {committed / MIB:.0f} MiB committed; peak "
        f"{peaks[Protected] / MIB:.0f} MiB, stock {peaks[Stock] / MIB:.0f} MiB",
    )
    assert committed <= 1.05 * sum(sizes) + 32 * MIB
    assert peaks[Protected] <= peaks[Stock] + max(sizes) + 64 * MIB
