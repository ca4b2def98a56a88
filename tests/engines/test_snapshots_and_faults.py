"""Adapters, hangs and chaos, with snapshots of an engine that spawns its workers as by default."""

import os
import signal

import pytest

from harness import chaos
from harness.checkpoints import write_adapter
from harness.engines import SGLANG, Protected, cpu_environment
from harness.snapshots import snapshot_variables
from tests.engines import kept_kv
from tests.engines.answers import assert_answers_like
from tests.engines.faults import fail_and_check
from tests.matrix.cells import cell

pytestmark = [pytest.mark.engine, pytest.mark.long]

HANG_TIMEOUT = 4


@pytest.fixture(scope="module")
def replica(kind, criu, stock, tmp_path_factory):
    env = cpu_environment(**snapshot_variables(tmp_path_factory.mktemp("snapshots")))
    flags = *kind.cpu_flags, *kind.fault_flags, *kind.lora_flags, *kept_kv.FLAGS[kind.name]
    flags += "--recover-hang-timeout", HANG_TIMEOUT
    via = chaos.OWN_DEV_SHM + kind.supervisor
    with Protected(kind, tmp_path_factory.mktemp("replica"), *flags, env=env, via=via) as server:
        server.wait_for_snapshot()
        yield server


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


def test_kept_blocks_serve_only_the_adapter_that_computed_them(kind, replica, tmp_path):
    prompt, salt = kept_kv.prompt_of(kept_kv.BLOCK + 8), kept_kv.new_salt()

    def cached_tokens(name=None):
        adapter = {"model": kind.lora_model.format(name)} if name else {}
        return kept_kv.cached_tokens(replica, prompt, **salt, **adapter)

    for seed, name in enumerate(("first", "second")):
        replica.change_adapter(kind, "load", name, write_adapter(tmp_path / name, seed))
    assert cached_tokens("first") == 0
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    replica.kill_primary()
    replica.wait_for_recovery(earlier + 1)
    assert (cached_tokens("second"), cached_tokens()) == (0, 0)
    assert cached_tokens("first") >= kept_kv.BLOCK

    replica.change_adapter(kind, "unload", "first")
    replica.change_adapter(kind, "load", "first", write_adapter(tmp_path / "first", seed=2))
    assert cached_tokens("first") == 0
    for name in ("first", "second"):
        replica.change_adapter(kind, "unload", name)


@pytest.mark.parametrize("process", range(3))
def test_each_process_stopped_alone(replica, stock, process):
    def stop(primary):
        os.kill(primary.pids[process], signal.SIGSTOP)

    fail_and_check(replica, stock, stop, "hang")


def test_a_deadlocked_detokenizer(kind, replica, stock):
    if kind is not SGLANG:
        pytest.skip("vLLM detokenizes in its API server")

    def arm(primary):
        os.kill(kind.titled("sglang::detokenizer", primary.pids)[0], signal.SIGRTMIN)

    assert "detokenizer" in fail_and_check(replica, stock, arm, "hang")


def test_a_short_chaos(kind, replica):
    report = chaos.unleash(replica, chaos.Real(kind), faults=3, seed=3)
    assert (report.problems(), report.faults.total()) == ([], 3)
