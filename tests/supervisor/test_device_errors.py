"""A replica of the scriptable engine on the simulated GPU, and what that GPU reports."""

import ctypes
from contextlib import closing

import pytest

from harness.servers import GmsServer, environment, kill_engine, wait_until
from harness.snapshots import snapshot_variables
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import Want
from llm_recover.memory.backend import Access
from llm_recover.memory.host import HostBackend
from llm_recover.memory.weights import WeightRegion
from llm_recover.supervisor.replica import EXIT_GPU_NEEDS_RESET
from tests.simulated_gpu import SimulatedGpu

pytestmark = pytest.mark.slow

DRAIN_AND_RESET, EXCLUSIVE_PROCESS = 4, 3


@pytest.fixture
def gpu(tmp_path):
    return SimulatedGpu(tmp_path / "gpu")


@pytest.fixture
def start(scripted, gpu, tmp_path):
    (tmp_path / "script").mkdir()
    (tmp_path / "script" / "model.bin").touch()

    def start(*options, gpus=1, script=(), **variables):
        return scripted(
            *options,
            arguments=["--gpus", gpus],
            env=gpu.env | variables,
            script=script,
            script_dir=tmp_path / "script",
        )

    return start


@pytest.fixture
def snapshots(criu, tmp_path):
    return snapshot_variables(tmp_path / "snapshots")


def test_harmless_xids_other_gpus_and_a_passed_verification_change_nothing(start, gpu):
    replica = start()
    replica.wait_for("parked")
    gpu.raise_xid(79, device=1)
    for xid in (13, 31, 43, 45, 62):
        gpu.raise_xid(xid)
    replica.wait_until(lambda: "e2 has verified the weights" in replica.log)
    assert replica.log.count("has verified") == 1
    assert [engine.id for engine in replica.status().engines] == ["e1", "e2"]


def test_an_xid_just_after_a_promotion_discards_everything(start, gpu, tmp_path):
    with GmsServer(tmp_path / "gms", env=environment(**gpu.env)) as gms:
        replica = start("--gms-socket", gms.socket, "--shadows", "2")
        replica.wait_for("parked", count=2)
        replica.kill_primary()
        assert replica.wait_for_recovery().path == "shadow"
        gpu.raise_xid(48)
        recovery = replica.wait_for_recovery(2)
        assert (recovery.cause, recovery.path) == ("device", "cold")
        assert recovery.reason.startswith("XID 48")
        serving = replica.wait_for("serving").id
        assert [held.key.fingerprint for held in gms.sets()] == [f"load-by-{serving}"]


def test_the_xids_of_a_killed_engines_peers_cost_one_verification(start, gpu):
    replica = start(gpus=2)
    replica.wait_for("parked")
    replica.kill_primary()
    replica.wait_for_recovery()
    for xid in (94, 145, 137):
        gpu.raise_xid(xid, device=1)
    replica.wait_until(lambda: "has verified the weights" in replica.log)
    replica.wait_for("parked")
    assert replica.log.count("has verified the weights") == 1
    assert [(r.cause, r.path) for r in replica.status().recoveries] == [("exit", "shadow")]


def test_a_contained_ecc_error_costs_one_reload_and_raises_an_alert(start, gpu):
    replica = start()
    replica.wait_for("parked")
    answer = replica.http.post("/generate").text
    replica.script("e3.slow-import")
    gpu.raise_xid(48)
    replica.wait_until(lambda: "starting e3" in replica.log)
    # The rest of the same error's reports, at the worst time.
    gpu.set_ecc_errors(1)
    gpu.set_recovery_action(DRAIN_AND_RESET)
    for xid in (63, 94, 154):
        gpu.raise_xid(xid)
    replica.wait_until(lambda: "ECC errors: 1" in replica.log and "XID 154" in replica.log)
    replica.unscript("e3.slow-import")
    replica.wait_for_recovery()  # e3 is parked for a moment too
    assert replica.wait_for("parked").id == "e4"
    assert [(r.cause, r.path) for r in replica.status().recoveries] == [("device", "cold")]
    assert replica.http.post("/generate").text == answer
    assert "draining and a GPU reset" in replica.wait_for_alert()


def test_drain_and_reset_alone_is_an_alert_at_the_start_and_also_a_doubt_later(start, gpu):
    gpu.set_recovery_action(DRAIN_AND_RESET)
    replica = start(gpus=2)
    assert replica.wait_for("parked").id == "e2"
    assert replica.wait_for_alert().startswith(gpu.uuids[0])
    assert "verified" not in replica.log
    gpu.set_recovery_action(DRAIN_AND_RESET, device=1)
    gpu.raise_xid(154, device=1)
    replica.wait_until(lambda: "e2 has verified the weights" in replica.log)
    assert (len(replica.status().alerts), replica.status().recoveries) == (2, [])


def test_a_gpu_that_needs_a_reset_at_the_start_gets_no_load_and_another_gpus_need_no_say(
    start, gpu
):
    gpu.set_recovery_action(1, device=1)
    with start("--shadows", "0") as replica:
        replica.wait_for("serving")
    replica = start(gpus=2, script=["e1.slow-load"])
    assert replica.process.wait(20) == EXIT_GPU_NEEDS_RESET


def test_exclusive_compute_mode_is_refused_unless_no_shadow_is_wanted(start, gpu):
    gpu.set_compute_mode(EXCLUSIVE_PROCESS)
    replica = start()
    assert replica.process.wait(20) == 1
    replica.wait_for_log("is in exclusive compute mode")
    assert gpu.peak_bytes() == 0
    start("--shadows", "0").wait_for("serving")


def test_a_mig_instance_hears_of_its_own_faults_and_its_gpus(scripted, tmp_path):
    gpu = SimulatedGpu(tmp_path / "mig", mig=True)
    replica = scripted(arguments=["--gpus", 1], env=gpu.env)
    replica.wait_for("parked")
    gpu.raise_xid(48, instance=gpu.MIG_INSTANCE_ID + 1)
    gpu.raise_xid(94, instance=gpu.MIG_INSTANCE_ID)
    replica.wait_until(lambda: "e2 has verified the weights" in replica.log)
    assert replica.status().recoveries == []
    gpu.raise_xid(79)
    assert replica.process.wait(20) == EXIT_GPU_NEEDS_RESET
    assert "not watched" not in replica.log


@pytest.mark.parametrize("call", ["nvmlInitWithFlags", "nvmlDeviceRegisterEvents"])
def test_on_a_device_that_is_not_watched_every_failure_costs_a_verification(start, gpu, call):
    gpu.fail(call, error=999)
    replica = start()
    replica.wait_for("parked")
    assert f"{gpu.uuids[0]} is not watched for errors" in replica.wait_for_alert()
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "shadow"
    log = replica.wait_for_log("recovered by")
    assert log.index("e2 has verified the weights") < log.index("recovered by")


def test_an_xid_while_the_first_engine_loads_counts(start, gpu):
    replica = start(script=["e1.slow-start"])
    replica.wait_until(lambda: gpu.used_bytes())
    gpu.raise_xid(48)
    replica.unscript("e1.slow-start")
    replica.wait_until(lambda: [e for e in replica.engines("serving") if e.id != "e1"])
    assert replica.wait_for("serving").started_from == "cold"


@pytest.mark.parametrize(
    "fault", [lambda gpu: gpu.raise_xid(119), lambda gpu: gpu.set_recovery_action(1)]
)
def test_a_gpu_that_needs_a_reset_is_released(start, gpu, tmp_path, fault):
    with GmsServer(tmp_path / "gms", env=environment(**gpu.env)) as gms:
        replica = start("--gms-socket", gms.socket)
        replica.wait_for("parked")
        fault(gpu)
        assert replica.process.wait(20) == EXIT_GPU_NEEDS_RESET == 75
        assert (gms.sets(), gpu.used_bytes()) == ([], 0)


def test_a_failed_canary_uncovers_corrupt_weights(scripted, gms):
    replica = scripted("--gms-socket", gms.socket)
    shadow = replica.wait_for("parked")
    answer = replica.http.post("/generate").text
    lease = Lease(gms.socket, gms.sets()[0].key, Want.READ, 0)
    with closing(WeightRegion(HostBackend(), lease)) as region:
        (slab,) = region.slabs.values()
        region.backend.set_access(slab.address, slab.size, Access.READ_WRITE)
        ctypes.c_uint8.from_address(slab.address).value ^= 1
        kill_engine(shadow)
        recovery = replica.wait_for_recovery()
        assert sorted(held.state for held in gms.sets()) == ["committed", "condemned"]
    assert (recovery.cause, recovery.path) == ("device", "cold")
    assert replica.http.post("/generate").text == answer


def test_cuda_state_is_captured_in_order_and_rebuilt_after_an_xid(start, gpu, snapshots):
    replica = start(**snapshots)
    replica.wait_for_snapshot()
    pid, answer = replica.wait_for("parked").pids[0], replica.http.post("/generate").text
    assert gpu.checkpoint_calls() == [
        (s, pid, 0) for s in ("lock", "checkpoint", "restore", "unlock")
    ]
    used = gpu.used_bytes()
    gpu.raise_xid(48)
    recovery = replica.wait_for_recovery()
    assert (recovery.cause, recovery.path) == ("device", "snapshot")
    assert replica.http.post("/generate").text == answer
    replica.wait_for("parked")
    assert gpu.used_bytes() == used
    replica.stop()
    wait_until(lambda: gpu.used_bytes() == 0)

    moved = start(**snapshots, CUDA_VISIBLE_DEVICES="1,0")
    assert moved.wait_for("serving").started_from == "snapshot"
    assert moved.http.post("/generate").text == answer
    moved.wait_for("parked")
    assert (gpu.used_bytes(0), gpu.used_bytes(1)) == (0, used)


def test_a_failed_cuda_step_costs_a_capture_or_a_rung_but_never_the_service(start, gpu, snapshots):
    gpu.fail("cuCheckpointProcessCheckpoint", error=801)
    replica = start("--shadows", "0", **snapshots)
    assert "CUDA could not checkpoint" in replica.wait_for_alert()
    replica.wait_for_snapshot()
    replica.wait_until(lambda: len(replica.status().engines) == 1)
    gpu.fail("cuCheckpointProcessRestore")
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "gms"
    replica.wait_for_log("CUDA could not restore")


def test_several_gpus_are_opt_in_and_an_old_driver_is_refused(start, gpu, snapshots):
    with start(gpus=2, **snapshots) as replica:
        replica.wait_for("parked")
        assert replica.status().snapshot is None
        replica.wait_for_log("--recover-snapshot-multi-gpu")
    with start("--snapshot-multi-gpu", gpus=2, **snapshots) as replica:
        replica.wait_for_snapshot()
        replica.kill_primary()
        replica.wait_until(lambda: [e for e in replica.engines("parked") if e.id == "e3"])
        assert replica.wait_for("parked").started_from == "snapshot"
    gpu.set_driver_version("550.54.15")
    replica = start(**snapshots)
    assert replica.process.wait(20) == 2
    replica.wait_for_log("driver 570 or newer")
