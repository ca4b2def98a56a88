"""Each kind of fault in a real engine, and the recovery from it."""

import ctypes
import hashlib
import os
import signal
import time
from contextlib import closing

import pytest

from harness import faults
from harness.servers import kill_engine
from llm_recover.gms import client
from llm_recover.gms.protocol import Want
from llm_recover.memory.host import HostBackend
from llm_recover.memory.weights import WeightRegion
from tests.engines.answers import assert_answers_like, assert_same_answers
from tests.engines.faults import SHARED_HANG_TIMEOUT, fail_and_check, signal_worker
from tests.engines.kept_kv import an_idle_prompt_is_kept
from tests.matrix.cells import cell

pytestmark = pytest.mark.engine


def kill_process(number):
    return lambda primary: os.kill(primary.pids[number], signal.SIGKILL)


@cell("dense", "equal")
def test_the_first_engine_and_a_shadow_after_its_servers_death_answer_as_stock(replica, stock):
    assert replica.first_engine.started_from == "cold"
    assert_same_answers(replica.first_answers, stock.answers)
    fail_and_check(replica, stock, kill_process(0), questions=len(stock.answers))


@pytest.mark.long_on("vllm")
def test_the_second_process_killed_alone(replica, stock):
    fail_and_check(replica, stock, kill_process(1))


@pytest.mark.long_on("vllm")
def test_after_an_exception_in_the_worker_the_shadow_serves(kind, replica, stock):
    reason = fail_and_check(replica, stock, signal_worker(kind, signal.SIGUSR1))
    assert "raised RuntimeError" in reason
    replica.wait_for_log("RuntimeError: an injected fault")
    assert replica.wait_for("parked").started_from == "snapshot"


def test_a_write_to_the_weights_faults_only_its_author(kind, replica, stock):
    def digest():
        socket = replica.run_dir / "gms.sock"
        lease = client.Lease(socket, client.list_sets(socket)[0].key, Want.READ, timeout=0)
        with closing(WeightRegion(HostBackend(), lease)) as region:
            slabs = [ctypes.string_at(slab.address, slab.size) for slab in region.slabs.values()]
        return hashlib.sha256(b"".join(slabs)).hexdigest()

    before = digest()
    assert "died" in fail_and_check(replica, stock, signal_worker(kind, signal.SIGUSR2))
    assert digest() == before


@pytest.mark.long_on("vllm")
def test_a_clone_logs_under_its_own_name_and_samples_on_its_own(replica, stock):
    samples = []
    for _ in range(2):
        replica.wait_for("parked")
        earlier = len(replica.status().recoveries)
        replica.kill_primary()
        replica.wait_for_recovery(earlier + 1)
        samples.append(replica.complete("Once upon", 16, temperature=1.5)["text"])
    serving = replica.wait_for("serving")
    assert serving.started_from == "snapshot"
    assert samples[0] != samples[1]
    replica.wait_until(lambda: f"[{serving.id}] " in replica.log)


@pytest.mark.long_on("sglang")
def test_a_deadlocked_worker_and_its_stack(kind, replica, stock):
    reason = fail_and_check(replica, stock, signal_worker(kind, signal.SIGRTMIN), "hang")
    assert "made no progress" in reason
    replica.wait_for_log(" in deadlock_if_armed")


@pytest.mark.long_on("vllm")
def test_a_prefill_longer_than_the_timeout_is_no_hang(kind, replica):
    replica.wait_for("parked")
    earlier = replica.status().recoveries
    signal_worker(kind, faults.SLOW_STEP)(replica.wait_for("serving"))
    began = time.monotonic()
    replica.complete(list(range(1000, 1100)), 1)  # one step, of 30 layers
    assert time.monotonic() - began > SHARED_HANG_TIMEOUT + 2
    assert replica.status().recoveries == earlier


def test_a_planned_handover_in_the_middle_of_a_stream(replica):
    shadow = replica.wait_for("parked")
    request = replica.request("Go on:", 40, stream=True)
    with (
        an_idle_prompt_is_kept(replica),
        replica.http.stream("POST", "/v1/completions", json=request) as response,
    ):
        events = filter(None, response.iter_lines())
        next(events)
        handover = replica.hand_over()
        *_, last, done = events
    assert '"finish_reason":"length"' in last
    assert done == "data: [DONE]"
    assert (handover.returncode, replica.wait_for("serving").id) == (0, shadow.id)


@pytest.mark.long_on("vllm")
def test_gms_and_both_engines_die_and_the_snapshot_rung_answers(replica, stock):
    def kill_all(primary):
        status = replica.status()
        os.kill(status.gms.pid, signal.SIGKILL)
        for engine in status.engines[::-1]:
            kill_engine(engine)

    with an_idle_prompt_is_kept(replica):
        fail_and_check(replica, stock, kill_all, path="snapshot")
    replica.wait_for_log("taken over the same pages")


@pytest.mark.long_on("sglang")
def test_the_next_start_comes_from_the_snapshot_and_refills_gms(kind, start, replica, stock):
    with start(*kind.switch, "--recover-shadows", "0") as second:
        assert second.wait_for("serving").started_from == "snapshot"
        assert_answers_like(second, stock.answers)
