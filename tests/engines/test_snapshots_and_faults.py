"""One replica of a real engine with snapshots. Shadows come in seconds, so it can fail often."""

import ctypes
import hashlib
import os
import signal
from contextlib import closing

import pytest

from harness import chaos
from harness.engines import SGLANG, Protected, cpu_environment
from harness.servers import kill_engine
from harness.snapshots import snapshot_variables
from llm_recover.gms import client
from llm_recover.gms.protocol import Want
from llm_recover.memory.host import HostBackend
from llm_recover.memory.weights import WeightRegion
from tests.engines.answers import assert_answers_like
from tests.matrix.cells import cell

pytestmark = pytest.mark.engine

HANG_TIMEOUT = 4


@pytest.fixture(scope="module")
def start(kind, criu, tmp_path_factory):
    env = cpu_environment(**snapshot_variables(tmp_path_factory.mktemp("snapshots")))
    flags = *kind.cpu_flags, *kind.fault_flags, *kind.lora_flags
    flags += "--recover-hang-timeout", HANG_TIMEOUT
    return lambda *more, via=(): Protected(
        kind, tmp_path_factory.mktemp("replica"), *flags, *more, env=env, via=via
    )


@pytest.fixture(scope="module")
def replica(kind, start, stock):
    with start(via=chaos.OWN_DEV_SHM + kind.supervisor) as server:
        server.wait_for_snapshot()
        yield server


def fail_and_check(replica, stock, fail, cause="exit", path="shadow"):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    fail(replica.wait_for("serving"))
    assert_answers_like(replica, stock.answers[:1])
    (recovery,) = replica.status().recoveries[earlier:]
    assert (recovery.cause, recovery.path) == (cause, path)
    return recovery.reason


def signal_worker(kind, signum):
    return lambda primary: os.kill(kind.workers(primary.pids)[0], signum)


def test_after_an_exception_in_the_worker_the_captured_shadow_serves(kind, replica, stock):
    reason = fail_and_check(replica, stock, signal_worker(kind, signal.SIGUSR1))
    assert "raised RuntimeError" in reason
    assert "RuntimeError: an injected fault" in replica.log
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


def test_a_clone_logs_under_its_own_name_and_samples_on_its_own(replica, stock):
    samples = []
    for _ in range(2):
        replica.wait_for("parked")
        earlier = len(replica.status().recoveries)
        replica.kill_primary()
        replica.wait_for_recovery(earlier + 1)
        samples.append(replica.complete("Once upon", 16, temperature=1.5)["text"])
    serving = replica.wait_for("serving")
    assert (serving.started_from, samples[0] != samples[1]) == ("snapshot", True)
    replica.wait_until(lambda: f"[{serving.id}] " in replica.log)


@cell("lora", "equal")
def test_an_adapter_outlives_two_engines_and_an_unloaded_one_stays_away(kind, replica, stock):
    assert stock.adapted_answers[1][0] != stock.answers[1][0]
    pirate, gone = map(kind.lora_model.format, ("pirate", "gone"))
    for name in ("pirate", "gone"):
        replica.change_adapter(kind, "load", name, stock.adapter)
    assert_answers_like(replica, stock.adapted_answers, model=pirate)
    for unloaded in (None, "gone"):  # first a shadow that was parked meanwhile, then a new clone
        replica.wait_for("parked")
        if unloaded:
            replica.change_adapter(kind, "unload", unloaded)
        replica.kill_primary()
        assert_answers_like(replica, stock.adapted_answers, model=pirate)
    request = replica.request("Hello", 1, model=gone)
    assert replica.http.post("/v1/completions", json=request).is_client_error
    assert_answers_like(replica, stock.answers[:1])
    replica.change_adapter(kind, "unload", "pirate")


@pytest.mark.parametrize("process", range(2))  # the third where shadows start without a snapshot
def test_each_process_killed_alone(replica, stock, process):
    fail_and_check(replica, stock, lambda primary: os.kill(primary.pids[process], signal.SIGKILL))


@pytest.mark.parametrize("process", range(3))
def test_each_process_stopped_alone(replica, stock, process):
    def stop(primary):
        os.kill(primary.pids[process], signal.SIGSTOP)

    fail_and_check(replica, stock, stop, "hang")


def test_a_deadlocked_worker_and_its_stack(kind, replica, stock):
    reason = fail_and_check(replica, stock, signal_worker(kind, signal.SIGRTMIN), "hang")
    assert "made no progress" in reason
    assert " in deadlock_if_armed" in replica.log


def test_a_deadlocked_detokenizer(kind, replica, stock):
    if kind is not SGLANG:
        pytest.skip("vLLM detokenizes in its API server")

    def arm(primary):
        os.kill(kind.titled("sglang::detokenizer", primary.pids)[0], signal.SIGRTMIN)

    assert "detokenizer" in fail_and_check(replica, stock, arm, "hang")


def test_a_prefill_longer_than_the_timeout_is_no_hang(replica):
    earlier = replica.status().recoveries
    prompts = [list(range(start, start + 900)) for start in (1000, 2000, 3000)]
    response = replica.http.post("/v1/completions", json=replica.request(prompts, 1))
    assert (response.status_code, replica.status().recoveries) == (200, earlier)


def test_a_planned_handover_in_the_middle_of_a_stream(replica):
    shadow = replica.wait_for("parked")
    request = replica.request("Go on:", 40, stream=True)
    with replica.http.stream("POST", "/v1/completions", json=request) as response:
        events = filter(None, response.iter_lines())
        next(events)
        handover = replica.hand_over()
        *_, last, done = events
    assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
    assert (handover.returncode, replica.wait_for("serving").id) == (0, shadow.id)


def test_gms_and_both_engines_die_and_the_snapshot_rung_answers(replica, stock):
    def kill_all(primary):
        status = replica.status()
        os.kill(status.gms.pid, signal.SIGKILL)
        for engine in status.engines[::-1]:
            kill_engine(engine)

    fail_and_check(replica, stock, kill_all, path="snapshot")
    assert "taken over the same pages" in replica.log


def test_the_next_start_comes_from_the_snapshot_and_refills_gms(kind, start, replica, stock):
    with start(*kind.switch, "--recover-shadows", "0") as second:
        assert second.wait_for("serving").started_from == "snapshot"
        assert_answers_like(second, stock.answers)


def test_a_short_chaos(kind, replica):
    report = chaos.unleash(replica, chaos.Real(kind), faults=3, seed=3)
    assert (report.problems(), report.faults.total()) == ([], 3)
