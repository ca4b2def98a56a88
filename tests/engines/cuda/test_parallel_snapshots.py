"""Both CUDA workers are captured and restored on two simulated H100s, with graphs on."""

import pytest

from harness.checkpoints import write_llama
from harness.engines import ENGINES, SGLANG, Protected, gpu_environment
from harness.snapshots import snapshot_variables
from tests.engines.answers import answers, assert_same_answers
from tests.engines.cuda.test_parallel_cuda import FLAGS, PROMPT, TOKENS, graph_launches
from tests.simulated_gpu import H100, SimulatedGpu

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.mark.parametrize("name", ENGINES)
def test_two_ranks_are_captured_and_their_clones_replay_graphs(name, criu, tmp_path):
    kind = ENGINES[name]
    write_llama(model := tmp_path / "model")
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100, computes=kind is SGLANG)
    env = gpu_environment(name, gpu, **snapshot_variables(tmp_path / "snapshots"))
    if kind is SGLANG:
        env |= gpu.with_jobs()
    flags = "--tensor-parallel-size", "2", *FLAGS[name], "--recover-snapshot-multi-gpu"

    def start(directory):
        return Protected(kind, directory, *flags, model=model, env=env, via=kind.supervisor)

    with start(tmp_path / "first") as replica:
        replica.wait_for_snapshot()
        assert "its own imports" not in replica.log
        assert "imports the engine anew" not in replica.log
        for process in replica.parents():
            assert [call for call in gpu.calls(process.pid) if not call.startswith("nvml")] == []
        checkpointed = [call for call in gpu.checkpoint_calls() if call.step == "checkpoint"]
        assert len(checkpointed) >= 2
        before = answers(replica)
        for number in (1, 2):  # to the shadow that was captured, and then to a clone
            replica.wait_for("parked")
            replica.kill_primary()
            assert replica.wait_for_recovery(number).path == "shadow"
            assert_same_answers(answers(replica), before)
        assert replica.wait_for("serving").started_from == "snapshot"
    with start(tmp_path / "second") as restored:
        engine = restored.wait_for("serving")
        assert engine.started_from == "snapshot"
        ranks = kind.workers(engine.pids)
        launches = [graph_launches(gpu, pid) for pid in ranks]
        restored.complete(PROMPT, TOKENS)
        replays = [graph_launches(gpu, pid) - n for pid, n in zip(ranks, launches, strict=True)]
        assert len(replays) == 2
        assert min(replays) >= TOKENS - 1
        assert_same_answers(answers(restored), before)
    assert not [call for call in gpu.checkpoint_calls() if call.error]
    assert "simulated GPU:" not in replica.log + restored.log
