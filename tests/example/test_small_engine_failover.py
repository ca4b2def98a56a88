"""Whole failovers of the small engine, which reaches the core through its plugin alone."""

import re
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.engines import model_path
from llm_recover.servers.client import CompletionClient
from llm_recover.system.units import GIB, MIB
from tests.simulated_gpu import H100, SimulatedGpu
from tests.support import streams, unstreamed
from tests.support.drills import assert_passed, drill
from tests.support.example_engine import SmallProtected, SmallStock, command, small_environment

pytestmark = pytest.mark.engine

REQUESTS = [
    {"prompt": "A", "temperature": 0},
    {"prompt": "A prompt that takes more than two steps to prefill", "temperature": 0},
    {"prompt": "A", "temperature": 1, "seed": 7},
]


def answers(server, background, kill=lambda: None):
    """To all of `REQUESTS` at once. `kill` is called when the first has a few tokens."""
    once = threading.Lock()

    def on_piece(answer):
        if len(answer.pieces) == 4 and once.acquire(blocking=False):
            kill()

    client = CompletionClient(server.port, timeout=server.timeout)
    asked = [background(client.stream, r | {"max_tokens": 24}, on_piece) for r in REQUESTS]
    assert [future.result().error for future in asked] == [None] * len(REQUESTS)
    return [future.result().text for future in asked]


def stock_answers(directory, background, **variables):
    with SmallStock(directory / "stock", "--max-model-len=128", **variables) as stock:
        return answers(stock.wait_until_up(), background)


def resumed_streams(replica):
    metrics = replica.http.get("/metrics").text
    return float(re.search(r"^llm_recover_requests_resumed_total (.+)", metrics, re.M)[1])


def test_the_drill_passes_on_a_cpu(tmp_path):
    report = drill(command("--device=cpu", "--max-model-len=128"), small_environment(tmp_path))
    assert_passed(report)
    assert (report.near_ties, report.loader_reason) == (0, None)
    assert report.long_prompt_tokens >= 60
    assert report.recoveries[0]["kept_tokens"] >= 32
    assert (report.stock_kv_tokens, report.kv_tokens_given_up) == (16 * 128, 0)


def test_an_answer_that_is_not_streamed_goes_on_from_its_own_tokens(tmp_path):
    """It has no seed, so an engine that began anew would sample another start."""
    body = {"prompt": "A", "max_tokens": 500, "ignore_eos": True, "logprobs": 0}
    flags = "--device=cpu", "--recover-shadows=0"
    with SmallProtected(tmp_path, *flags) as replica, streams.serving_engine(replica) as engine:
        first = unstreamed.ask(engine, "/v1/completions", body)
        resumed = unstreamed.ask(engine, "/v1/completions", body, first.entries[:10])
    old, new = (answer.json["choices"][0]["logprobs"]["tokens"] for answer in (first, resumed))
    assert (new[:10], len(new)) == (old[:10], 500)
    assert new != old


def test_a_shadow_on_a_gpu_is_small_and_resumes_streams_from_its_graph(tmp_path, background):
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100, context_bytes=512 * MIB, computes=True)
    flags = "--max-model-len=128", "--dtype=float32", "--kv-cache-size=60GiB"
    with SmallProtected(tmp_path / "replica", *flags, **gpu.env) as replica:
        expected = stock_answers(tmp_path, background)  # on the CPU
        shadow = replica.wait_for("parked")
        assert 60 * GIB < gpu.used_bytes() < 62 * GIB
        assert answers(replica, background) == expected  # so that there are blocks to keep
        gpu.set_reclaim_delay(0.2)  # the fence waits for that
        before = gpu.calls(shadow.pids[0])
        assert answers(replica, background, replica.kill_primary) == expected
        recovery = replica.wait_for_recovery()
        assert (recovery.path, recovery.why_none_kept) == ("shadow", None)
        assert resumed_streams(replica) > 0
        after = gpu.calls(shadow.pids[0])
        assert after["cuMemCreate"] == before["cuMemCreate"]
        assert gpu.peak_bytes() < 62 * GIB
        assert after["cudaGraphLaunch"] > before["cudaGraphLaunch"]
        assert after["cudaStreamBeginCapture"] == 1


@pytest.mark.long
def test_the_drill_passes_on_a_gpu_at_the_default_flags(tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100, context_bytes=512 * MIB, computes=True)
    report = drill(command(), small_environment(tmp_path, **gpu.env), kills=2)
    assert_passed(report, kills=2)
    assert 512 * MIB < report.shadow_device_bytes < 700 * MIB


@pytest.mark.long
def test_a_cache_that_leaves_no_room_for_a_shadow_is_refused(tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", context_bytes=512 * MIB, computes=True)
    with SmallProtected(tmp_path, "--kv-cache-size=3.2GiB", **gpu.env) as replica:
        assert replica.process.wait(replica.timeout) != 0
        assert re.search("no shadow fits on this GPU.*Lower --kv-cache-size", replica.log)


@pytest.mark.long
def test_streams_resume_after_a_restore_from_a_snapshot(tmp_path, background, criu):
    flags = f"--recover-snapshot-dir={tmp_path / 'snapshots'}", f"--recover-criu={criu}"
    with SmallProtected(tmp_path / "replica", "--max-model-len=128", *flags) as replica:
        expected = stock_answers(tmp_path, background)
        replica.wait_for_snapshot()
        replica.wait_for("parked")
        assert answers(replica, background) == expected  # so that there are blocks to keep
        assert answers(replica, background, replica.kill_all_engines) == expected
        recovery = replica.wait_for_recovery()
        assert (recovery.path, recovery.why_none_kept) == ("snapshot", None)


@pytest.mark.long
def test_a_real_checkpoint_answers_as_in_transformers_after_a_restart(tmp_path):
    prompt, path = "The capital of France is", model_path()
    tokenizer = AutoTokenizer.from_pretrained(path)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    expected = tokenizer.decode(output[inputs.input_ids.shape[1] :])
    with SmallProtected(tmp_path, "--max-model-len=24", "--recover-shadows=0", model=path) as r:
        r.wait_for("serving")
        r.kill_primary()
        assert r.complete(prompt, 8)["text"] == expected
        assert r.wait_for_recovery().path == "gms"
        assert "Loading in host memory" not in r.log
