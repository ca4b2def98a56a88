"""The real supervisor and GMS keep the scriptable engine's KV pool."""

import json
import os
import signal
from concurrent.futures import wait

import pytest

from harness.scriptable_engine.cache import TOKENS_PER_ENGINE
from harness.scriptable_engine.stream import is_one_answer
from harness.servers import BIN, GmsServer, is_alive, kill_engine, run, wait_until
from harness.snapshots import snapshot_variables
from llm_recover.gateway.head_start import LONGEST_SECONDS
from llm_recover.gms.client import list_sets
from llm_recover.policy.parts import kv_cache
from tests.simulated_gpu import SimulatedGpu
from tests.support.metrics import scrape
from tests.support.shortage import without_descriptors

pytestmark = pytest.mark.slow

HOLDS_TOKENS = ["all.holds-tokens"]


def kv_sets(gms):
    return [held for held in list_sets(gms.socket, with_unlisted=True) if "KV" in held.label]


def fail_over(replica):
    """Kills the primary, and returns that recovery."""
    number = len(replica.wait_until(replica.status).recoveries) + 1
    replica.kill_primary()
    return replica.wait_for_recovery(number)


def test_the_pool_passes_through_kills_a_handover_and_a_new_gms(scripted):
    replica = scripted(script=HOLDS_TOKENS)
    replica.wait_for("parked")
    recovery = fail_over(replica)
    assert (recovery.kept_tokens, recovery.why_none_kept) == (TOKENS_PER_ENGINE, None)
    assert "fence" in recovery.phases

    replica.wait_for("parked")
    assert replica.hand_over().returncode == 0
    replica.wait_for("parked")
    os.kill(replica.status().gms.pid, signal.SIGKILL)
    assert fail_over(replica).kept_tokens == 3 * TOKENS_PER_ENGINE
    replica.wait_for("parked")
    assert fail_over(replica).kept_tokens == 4 * TOKENS_PER_ENGINE
    assert scrape(replica)["llm_recover_kv_kept_tokens_total"] == 10 * TOKENS_PER_ENGINE


def test_an_engine_that_is_started_or_restored_in_the_outage_gets_it(scripted, criu, tmp_path):
    started = scripted("--shadows", "0", script=HOLDS_TOKENS)
    recovery = fail_over(started)
    assert (recovery.path, recovery.kept_tokens) == ("gms", TOKENS_PER_ENGINE)

    variables = snapshot_variables(tmp_path / "snapshots")
    (tmp_path / "script").mkdir()
    (tmp_path / "script" / "model.bin").touch()
    where = {"env": variables, "script_dir": tmp_path / "script"}
    restored = scripted("--shadows", "0", script=HOLDS_TOKENS, **where)
    restored.wait_for_snapshot()
    restored.wait_until(lambda: restored.status().waiting_for is None)
    recovery = fail_over(restored)
    assert (recovery.path, recovery.kept_tokens) == ("snapshot", TOKENS_PER_ENGINE)


def test_two_failures_of_the_engines_own_empty_it_and_status_says_why(scripted):
    replica = scripted(script=HOLDS_TOKENS)
    for number in (1, 2):
        replica.wait_for("parked")
        os.kill(replica.wait_for("serving").pids[0], signal.SIGUSR1)
        replica.wait_for_recovery(number)
    replica.wait_for_log("[e2] VERIFY")
    shown = run(BIN / "llm-recover", "status", "--json", "--dir", replica.run_dir).stdout
    kept = [(r["kept_tokens"], r["why_none_kept"]) for r in json.loads(shown)["recoveries"]]
    assert kept == [(TOKENS_PER_ENGINE, None), (0, kv_cache.REPEATED_FAILURE)]
    shown = run(BIN / "llm-recover", "status", "--dir", replica.run_dir).stdout
    assert kv_cache.REPEATED_FAILURE in shown


def test_in_a_shared_gms_each_replica_has_its_own_pool_which_ends_with_it(scripted, gms):
    shared = "--gms-socket", gms.socket
    stopped = scripted(*shared)
    stopped.wait_for("serving")  # the scriptable engine does not wait for another's load
    killed = scripted(*shared)
    without = scripted(*shared, "--keep-kv", "0", script=HOLDS_TOKENS)
    for replica in (stopped, killed, without):
        replica.wait_for("parked")
    listing = BIN / "gms-server", "list", "--json", "--socket", gms.socket
    assert [held["state"] for held in json.loads(run(*listing).stdout)] == ["committed"]
    assert len(json.loads(run(*listing, "--all").stdout)) == 3
    recovery = fail_over(without)
    assert (recovery.kept_tokens, recovery.why_none_kept) == (0, "keep-kv is off")
    assert run(BIN / "gms-server", "evict", "--socket", gms.socket).returncode == 0
    assert len(kv_sets(gms)) == 2
    stopped.stop()
    wait_until(lambda: len(kv_sets(gms)) == 1)
    killed.process.kill()
    wait_until(lambda: not kv_sets(gms))


def test_a_shared_gms_that_is_replaced_gets_the_pool_back(scripted, tmp_path):
    with GmsServer(tmp_path / "gms") as first:
        replica = scripted("--gms-socket", first.socket, script=HOLDS_TOKENS)
        replica.wait_for("parked")
        before = kv_sets(first)
    with GmsServer(tmp_path / "gms") as second:
        wait_until(lambda: kv_sets(second) == before)
        assert fail_over(replica).kept_tokens == TOKENS_PER_ENGINE


def test_a_shadow_that_warms_up_may_not_borrow(scripted):
    replica = scripted(script=["e2.borrow-early"])
    replica.wait_for_log("e2 may not touch the KV cache")
    assert replica.wait_for("parked").id == "e3"


def test_it_is_kept_while_the_supervisor_has_no_descriptor(scripted):
    replica = scripted(script=HOLDS_TOKENS)
    replica.wait_for("parked")
    primary = replica.wait_for("serving")
    with without_descriptors(replica):
        kill_engine(primary)
        replica.wait_for_log("e2 is serving")
    assert replica.wait_for_recovery().kept_tokens == TOKENS_PER_ENGINE


def test_a_new_request_waits_until_the_resumed_ones_have_had_output(scripted, background):
    replica = scripted(script=["all.wait-at-2", "e2.slow-promotion"])
    replica.wait_for("parked")
    body = {"tokens": 4, "wait_at": [2]}
    with replica.http.stream("POST", "/v1/completions", json=body) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if "data: " in line)
        got = [next(events), next(events)]
        replica.kill_primary()
        replica.wait_until(lambda: scrape(replica)["llm_recover_requests_waiting"] == 1)
        new = background(replica.http.post, "/v1/completions", json={"tokens": 1})
        replica.wait_until(lambda: scrape(replica)["llm_recover_requests_waiting"] == 2)
        replica.unscript("e2.slow-promotion")
        wait([new], 20)
        # The resumed stream is still without output, so the head start has run to its limit.
        assert new.result().elapsed.total_seconds() >= LONGEST_SECONDS
        replica.unscript("all.wait-at-2")
        got += events
    assert len(got) == 4
    assert is_one_answer(got)


@pytest.fixture
def gpu(tmp_path):
    return SimulatedGpu(tmp_path / "gpu")


@pytest.fixture
def on_gpu(scripted, gpu):
    def start():
        replica = scripted(arguments=["--gpus", 1], env=gpu.env, script=HOLDS_TOKENS)
        replica.wait_for("parked")
        return replica

    return start


def test_on_a_gpu_the_promotion_waits_until_the_dead_engines_memory_is_back(on_gpu, gpu):
    replica = on_gpu()
    gpu.set_reclaim_delay(3600)
    primary = replica.kill_primary()
    replica.wait_until(
        lambda: not any(map(is_alive, primary.pids)) and not replica.engines("serving")
    )
    assert replica.status().waiting_for == "e1 may still be writing to the KV cache"
    gpu.set_reclaim_delay(0)
    assert replica.wait_for_recovery().kept_tokens == TOKENS_PER_ENGINE


def test_a_context_that_stays_keeps_its_pages_and_the_next_engine_gets_fresh_ones(on_gpu, gpu):
    replica = on_gpu()
    replica.timeout = 60
    gpu.set_reclaim_delay(3600)
    recovery = fail_over(replica)
    assert (recovery.path, recovery.kept_tokens) == ("shadow", 0)
    assert recovery.why_none_kept == kv_cache.NOT_FENCED
    replica.wait_for("parked")
    gpu.set_reclaim_delay(0)
    assert fail_over(replica).kept_tokens == TOKENS_PER_ENGINE


def test_without_nvml_there_is_no_evidence_to_wait_for(on_gpu, gpu):
    gpu.fail("nvmlDeviceGetMemoryInfo", error=3, times=10**6)
    replica = on_gpu()
    assert fail_over(replica).why_none_kept == kv_cache.NOT_FENCED
    replica.wait_for_log("NVML does not tell the memory in use")
