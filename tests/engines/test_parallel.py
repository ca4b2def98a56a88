"""Engines of two ranks."""

import os
import re
import signal

import pytest

from tests.engines.answers import answers, assert_answers_like, assert_transformers_agrees
from tests.support.checkpoints import write_moe
from tests.support.engines import SGLANG, Protected, cpu_environment, model_path
from tests.support.servers import wait_until
from tests.support.snapshots import snapshots_where_possible

pytestmark = pytest.mark.engine


def start(kind, directory, model, *flags, **variables):
    env = cpu_environment(SGLANG_CPU_OMP_THREADS_BIND="0|1", **kind.forking, **variables)
    flags = *kind.cpu_flags, *kind.fault_flags, "--tensor-parallel-size", "2", *flags
    return Protected(kind, directory, *flags, model=model, env=env, via=kind.supervisor)


def assert_survives_rank_1(kind, replica, model):
    replica.wait_for("serving")
    reference = answers(replica)
    assert_transformers_agrees(model, reference)
    if replica.status().snapshot:
        replica.wait_for_snapshot()
    replica.wait_for("parked")
    os.kill(kind.workers(replica.wait_for("serving").pids)[1], signal.SIGKILL)
    assert_answers_like(replica, reference)
    recovery = replica.wait_for_recovery()
    assert (recovery.path, "rank 1" in recovery.reason) == ("shadow", True)
    return reference


def test_tensor_parallelism_survives_a_dead_writer_a_dead_rank_and_a_restore(
    kind, gms, tmp_path, request
):
    model = model_path("openai-community/gpt2")
    shared = {"LLM_RECOVER_GMS_SOCKET": gms.socket}

    with start(kind, tmp_path / "dying", model, STALL_RANK=0, **shared) as dying:
        stalled = dying.wait_until(lambda: re.search(r"stalled in pid (\d+)", dying.log), 600)
        assert sorted(held.state for held in gms.sets()) == ["committed", "writing"]
        os.kill(int(stalled[1]), signal.SIGKILL)
        assert dying.process.wait(60) != 0
    wait_until(lambda: len(gms.sets()) == 1)  # rank 1's, which counts for nothing alone

    snapshots = snapshots_where_possible(tmp_path / "snapshots")
    with start(kind, tmp_path / "clean", model, **shared, **snapshots) as replica:
        assert replica.wait_for("serving").started_from == "cold"
        assert replica.log.count("Published") == 2
        assert [held.state for held in gms.sets()] == ["committed"] * 2
        reference = assert_survives_rank_1(kind, replica, model)
        request.getfixturevalue("criu")
        assert replica.wait_for("parked").started_from == "snapshot"
        replica.kill_primary()
        assert_answers_like(replica, reference)


def test_expert_parallelism(kind, tmp_path):
    model = write_moe(tmp_path / "model")
    flags = ("--ep-size", "2") if kind is SGLANG else ("--enable-expert-parallel",)
    with start(kind, tmp_path, model, *flags) as replica:
        assert_survives_rank_1(kind, replica, model)
