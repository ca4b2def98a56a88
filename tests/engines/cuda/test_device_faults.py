"""The real engines' CUDA workers on a simulated GPU that is not at its best."""

import pytest

from harness.checkpoints import write_llama
from harness.engines import Protected, gpu_environment
from llm_recover.system.units import GIB, MIB
from tests.engines.commands.test_drill import GPU_FLAGS
from tests.simulated_gpu import SimulatedGpu
from tests.supervisor.test_device_errors import DRAIN_AND_RESET, EXCLUSIVE_PROCESS

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture
def start(kind, tmp_path):
    write_llama(model := tmp_path / "model")

    def start(gpu):
        options = {"model": model, "env": gpu_environment(kind.name, gpu), "via": kind.supervisor}
        return Protected(kind, tmp_path, *GPU_FLAGS[kind.name], **options)

    return start


def test_a_contained_ecc_error_is_survived_on_a_mig_instance_that_has_shrunk(start, kind, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", 6 * GIB, mig=True, computes=kind.name == "sglang")
    with start(gpu) as replica:
        replica.expects_alerts = True
        replica.wait_for("serving")
        expected = replica.complete("The capital of France is", 4)["text"]
        with gpu.hold(16 * MIB):  # the pages that the driver takes out of use
            gpu.set_ecc_errors(1)
            gpu.set_recovery_action(DRAIN_AND_RESET)
            for xid in (48, 63, 94, 154):
                gpu.raise_xid(xid)
            replica.wait_for_recovery()
            replica.wait_for("parked")
            assert replica.complete("The capital of France is", 4)["text"] == expected
        status = replica.status()
        assert [(r.cause, r.path) for r in status.recoveries] == [("device", "cold")]
        assert ["draining and a GPU reset" in alert for alert in status.alerts] == [True]


def test_exclusive_compute_mode_is_refused_before_the_load(start, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", 6 * GIB)
    gpu.set_compute_mode(EXCLUSIVE_PROCESS)
    with start(gpu) as replica:
        assert replica.process.wait(replica.timeout) != 0
    assert "is in exclusive compute mode" in replica.log
    assert "Published" not in replica.log
