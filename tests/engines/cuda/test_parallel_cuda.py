"""The engines' own CUDA workers on two simulated H100s, with graphs and default sizes.

The GPUs are one host's, or each that of a host of its own.
"""

import json
import os
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from harness.chaos import OWN_DEV_SHM
from harness.checkpoints import write_llama
from harness.engines import ENGINES, SGLANG, Protected, Stock, gpu_environment
from harness.servers import free_port, wait_until
from tests.engines.answers import answers, assert_same_answers, assert_transformers_agrees
from tests.simulated_gpu import H100, SimulatedGpu

pytestmark = pytest.mark.engine

FLAGS = {
    "vllm": (),
    # The backends whose kernels the simulation computes, in a type that repeats its results.
    "sglang": (
        *("--attention-backend", "triton", "--sampling-backend", "pytorch", "--dtype", "float32"),
        *("--grammar-backend", "none", "--sleep-on-idle"),
    ),
}
PROMPT, TOKENS = "Once upon a time", 32
GRAPHS_BEFORE_THE_KILL = 12  # a prefill takes three, and each later token one


def start(server_class, kind, directory, model, **options):
    gpu = SimulatedGpu(directory / "gpu", card=H100, computes=kind is SGLANG)
    env = gpu_environment(kind.name, gpu, VLLM_WORKER_MULTIPROC_METHOD="fork")
    flags = "--tensor-parallel-size", "2", *FLAGS[kind.name]
    return gpu, server_class(kind, directory, *flags, model=model, env=env, **options)


@contextmanager
def on_one_host(kind, directory, model):
    """Gives the GPUs, the replica, and the host of each rank."""
    gpu, replica = start(Protected, kind, directory, model, via=kind.supervisor)
    with replica:
        yield gpu, replica, [replica]


@contextmanager
def on_two_hosts(kind, directory, model):
    gpu = SimulatedGpu(directory / "gpu", card=H100, computes=kind is SGLANG)
    port = free_port()
    meeting = (
        ["--dist-init-addr", f"127.0.0.1:{port}"] if kind is SGLANG else ["--master-port", port]
    )

    def host(rank):
        env = gpu_environment(kind.name, gpu, VLLM_WORKER_MULTIPROC_METHOD="fork")
        env["CUDA_VISIBLE_DEVICES"] = str(rank)
        flags = ["--tensor-parallel-size", 2, "--nnodes", 2, "--node-rank", rank, *meeting]
        flags += ["--headless"] if rank and kind is not SGLANG else []
        options = {"model": model, "env": env, "via": (*OWN_DEV_SHM, *kind.supervisor)}
        return Protected(kind, directory / f"host{rank}", *flags, *FLAGS[kind.name], **options)

    with host(0) as leader, host(1) as follower:
        yield gpu, leader, [leader, follower]


def workers(kind, hosts, state):
    return [pid for host in hosts for pid in kind.workers(host.wait_for(state).pids)]


def graph_launches(gpu, pid):
    return gpu.calls(pid).get("cudaGraphLaunch", 0)


def stream_through_the_death_of(rank, replica, gpu):
    """The rank stops in the middle of the answer, so its peer waits in a collective as it dies."""
    stops_at = graph_launches(gpu, rank) + GRAPHS_BEFORE_THE_KILL
    gpu.hang("cudaGraphLaunch", skip=GRAPHS_BEFORE_THE_KILL, pid=rank)
    request = replica.request(PROMPT, TOKENS, stream=True)
    with replica.http.stream("POST", "/v1/completions", json=request) as response:
        lines = (line for line in response.raise_for_status().iter_lines() if "data: " in line)
        first = next(lines)
        replica.wait_until(lambda: graph_launches(gpu, rank) > stops_at)
        os.kill(rank, signal.SIGKILL)
        *events, last = [line.removeprefix("data: ") for line in [first, *lines]]
    assert last == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_llama(directory)
    return directory


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("vllm", on_one_host), id="vllm"),
        pytest.param(("sglang", on_one_host), id="sglang", marks=pytest.mark.long),
        pytest.param(("vllm", on_two_hosts), id="vllm-hosts", marks=pytest.mark.long),
        pytest.param(("sglang", on_two_hosts), id="sglang-hosts", marks=pytest.mark.long),
    ],
)
def failover(request, model, tmp_path_factory):
    """What a replica did before and after the death of one rank."""
    name, started = request.param
    kind = ENGINES[name]
    directory = tmp_path_factory.mktemp(kind.name)
    with started(kind, directory, model) as (gpu, replica, hosts):
        shadows = workers(kind, hosts, "parked")
        seen = SimpleNamespace(kind=kind, answers_before=answers(replica))
        seen.parents_calls = {call for each in replica.parents() for call in gpu.calls(each.pid)}
        seen.cost = replica.status().shadow_cost
        seen.unbroken = replica.complete(PROMPT, TOKENS)["text"]
        seen.used_shares = [gpu.used_bytes(device) / gpu.memory_bytes for device in range(2)]
        while_parked = [graph_launches(gpu, pid) for pid in shadows]

        rank_1 = workers(kind, hosts, "serving")[1]
        seen.resumed = stream_through_the_death_of(rank_1, replica, gpu)
        seen.recovery = replica.wait_for_recovery()
        seen.answers_after = answers(replica)
        seen.replays = [
            graph_launches(gpu, pid) - earlier
            for pid, earlier in zip(shadows, while_parked, strict=True)
        ]
    wait_until(lambda: gpu.used_bytes(0) == gpu.used_bytes(1) == 0)
    for host in hosts:
        assert "simulated GPU:" not in host.log  # how it reports a misuse of the driver
    return seen


def test_the_shadow_replays_its_graphs_and_finishes_the_stream(failover):
    assert failover.recovery.path == "shadow"
    assert "rank 1" in failover.recovery.reason
    assert failover.recovery.kept_tokens >= 192, failover.recovery  # the longest of the prompts
    assert min(failover.used_shares) > 0.75  # so a second KV cache would not have fitted
    assert len(failover.replays) == 2
    assert min(failover.replays) > TOKENS
    assert failover.resumed == failover.unbroken
    assert_same_answers(failover.answers_after, failover.answers_before)


def test_status_tells_what_a_shadow_costs(failover):
    cost = failover.cost
    assert cost.kv_given_up_bytes == pytest.approx(cost.gpu_bytes, rel=0.05)
    assert cost.kv_bytes > H100.memory_bytes / 2
    assert cost.host_bytes > 100 << 20


def test_the_parent_never_called_the_cuda_driver(failover):
    assert [call for call in failover.parents_calls if not call.startswith("nvml")] == []


@pytest.mark.long
def test_the_output_is_stock(failover, model, tmp_path):
    _, stock = start(Stock, failover.kind, tmp_path, model)
    with stock:
        reference = answers(stock.wait_until_up())
        assert failover.resumed == stock.complete(PROMPT, TOKENS)["text"]
    assert_same_answers(failover.answers_after, reference)
    if failover.kind is SGLANG:  # vLLM's tokens are hashes
        assert_transformers_agrees(model, reference)
