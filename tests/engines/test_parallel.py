"""Engines of two ranks."""

import os
import re
import signal

import pytest

from harness.checkpoints import write_moe
from harness.engines import SGLANG, Protected, Stock, cpu_environment
from harness.servers import wait_until
from harness.snapshots import snapshots_where_possible
from tests.engines import kept_kv
from tests.engines.answers import answers, assert_answers_like, assert_transformers_agrees
from tests.matrix.cells import cell

pytestmark = pytest.mark.engine


@pytest.mark.long_on("vllm")
@cell("moe", "equal")
def test_tensor_and_expert_parallelism_survive_a_dead_writer_a_dead_rank_and_a_restore(
    kind, gms, tmp_path, request
):
    model = write_moe(tmp_path / "model")
    flags = *kind.cpu_flags, *kind.fault_flags, "--tensor-parallel-size", "2"
    flags += ("--ep-size", "2") if kind is SGLANG else ("--enable-expert-parallel",)
    flags += kept_kv.FLAGS[kind.name]
    env = cpu_environment(SGLANG_CPU_OMP_THREADS_BIND="0|1", **kind.forking)

    def start(name, **variables):
        variables = env | {"LLM_RECOVER_GMS_SOCKET": str(gms.socket)} | variables
        directory = tmp_path / name
        return Protected(kind, directory, *flags, model=model, env=variables, via=kind.supervisor)

    with Stock(kind, tmp_path / "stock", *flags, model=model, env=env) as stock:
        reference = answers(stock.wait_until_up())
    assert_transformers_agrees(model, reference)

    with start("dying", STALL_RANK="0") as dying:
        stalled = dying.wait_until(lambda: re.search(r"stalled in pid (\d+)", dying.log), 600)
        assert sorted(held.state for held in gms.sets()) == ["committed", "writing"]
        os.kill(int(stalled[1]), signal.SIGKILL)
        assert dying.process.wait(60) != 0
    wait_until(lambda: len(gms.sets()) == 1)  # rank 1's, which counts for nothing alone

    snapshots = snapshots_where_possible(tmp_path / "snapshots")
    with start("clean", **{name: str(value) for name, value in snapshots.items()}) as replica:
        assert replica.wait_for("serving").started_from == "cold"
        assert replica.log.count("Published") == 2
        assert [held.state for held in gms.sets()] == ["committed"] * 2
        assert_answers_like(replica, reference)
        if snapshots:
            replica.wait_for_snapshot()
        replica.wait_for("parked")

        with kept_kv.an_idle_prompt_is_kept(replica):
            os.kill(kind.workers(replica.wait_for("serving").pids)[1], signal.SIGKILL)
            assert_answers_like(replica, reference)
        recovery = replica.wait_for_recovery()
        assert recovery.path == "shadow"
        assert "rank 1" in recovery.reason

        request.getfixturevalue("criu")
        assert replica.wait_for("parked").started_from == "snapshot"
        with kept_kv.an_idle_prompt_is_kept(replica):
            replica.kill_primary()
            assert_answers_like(replica, reference)
