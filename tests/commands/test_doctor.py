"""`llm-recover doctor`, on this machine's CPU and on the simulated GPU."""

import resource

import msgspec
import pytest

from harness.servers import BIN, environment, run
from llm_recover.doctor.host import check_cgroups
from llm_recover.doctor.report import DoctorReport
from llm_recover.doctor.software import check_engines, check_variables
from llm_recover.system.units import GIB
from tests.simulated_gpu import SimulatedGpu


def doctor(*arguments, **variables):
    result = run(BIN / "llm-recover", "doctor", "--json", *arguments, env=environment(**variables))
    report = msgspec.json.decode(result.stdout, type=DoctorReport)
    assert result.returncode == (0 if report.rungs["shadow"] else 1)
    assert all(finding.remedy for finding in report.findings if finding.result != "ok")
    return report


def offered(report):
    return [rung for rung, is_offered in report.rungs.items() if is_offered]


def found(report, check):
    return [(f.result, f.detail) for f in report.findings if f.check == check]


@pytest.fixture
def gpu(tmp_path):
    return SimulatedGpu(tmp_path / "gpu", GIB)


def test_the_text_names_each_missing_rung_and_each_remedy():
    def tighten():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    env = environment(LLM_RECOVER_CPU="yes", LLM_RECOVER_CRIU="~/no criu")
    result = run(BIN / "llm-recover", "doctor", env=env, preexec_fn=tighten)
    text = " ".join(result.stdout.split())
    assert result.returncode == 0, text
    assert "ok engine vLLM 0.36" in text
    assert "ok self-test host memory: share" in text
    assert "/no criu is not a program remedy: install it" in text
    assert "warning open files up to 1024 remedy: raise" in text
    assert "yes shadow a parked engine takes over no snapshot see above: CRIU" in text


def test_an_allow_list_a_wrong_version_and_a_bad_variable_cost_every_rung(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    (finding,) = check_engines()
    assert (finding.remedy, len(finding.blocks)) == ("add `recover` to it", 4)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.1.0")
    assert "vLLM 0.1.0 is not supported" in [finding.detail for finding in check_engines()]
    monkeypatch.setenv("LLM_RECOVER_SHADOWS", "one")
    (finding,) = check_variables()
    assert "LLM_RECOVER_SHADOWS must be" in finding.detail
    assert len(finding.blocks) == 4


@pytest.mark.parametrize(("setting", "result"), [("0", "ok"), ("1", "warning")])
def test_an_enclosing_cgroup_that_kills_as_a_group_is_found(tmp_path, setting, result):
    (tmp_path / "pod" / "app").mkdir(parents=True)
    (tmp_path / "pod" / "memory.oom.group").write_text(setting + "\n")
    (tmp_path / "pod" / "pids.max").write_text("100\n")
    (tmp_path / "pod" / "app" / "pids.max").write_text("max\n")
    (tmp_path / "membership").write_text("0::/pod/app\n")
    oom, threads = check_cgroups(tmp_path, tmp_path / "membership")
    assert oom.result == result
    if setting == "1":
        assert "singleProcessOOMKill" in oom.remedy
    else:
        assert "singleProcessOOMKill" not in oom.remedy
    assert (threads.result, threads.detail) == ("warning", "up to 100")


@pytest.mark.slow
class TestOnTheSimulatedGpu:
    def test_a_sound_machine_offers_every_rung_and_keeps_no_memory(self, gpu, criu):
        report = doctor("--criu", criu, **gpu.env)
        assert offered(report) == ["shadow", "snapshot", "gms", "cold"]
        assert [(r, d[:12]) for r, d in found(report, "self-test")] == [
            ("ok", "GPU 0: share"),
            ("ok", "GPU 1: share"),
        ]
        assert found(report, "NVML") == [("ok", "it reports XIDs")]
        assert gpu.used_bytes() == 0

    def test_without_a_visible_gpu(self, gpu):
        assert offered(doctor(**gpu.env, CUDA_VISIBLE_DEVICES="")) == []

    def test_an_exclusive_gpu_has_room_for_no_shadow(self, gpu, criu):
        gpu.set_compute_mode(3, device=1)
        assert offered(doctor("--criu", criu, **gpu.env)) == ["gms", "cold"]

    def test_an_old_driver_costs_snapshots_and_a_full_gpu_nothing(self, gpu, criu):
        gpu.set_driver_version("550.54.15")
        gpu.fail("cuMemCreate", 2)
        report = doctor("--criu", criu, **gpu.env, CUDA_VISIBLE_DEVICES=0)
        assert offered(report) == ["shadow", "gms", "cold"]
        assert [result for result, _ in found(report, "self-test")] == ["warning"]

    def test_the_self_test_finds_a_driver_that_cannot_share(self, gpu):
        gpu.fail("cuMemImportFromShareableHandle", 801, skip=1)
        report = doctor(**gpu.env, CUDA_VISIBLE_DEVICES=0)
        assert offered(report) == []
        assert "CUDA_ERROR_NOT_SUPPORTED" in found(report, "self-test")[0][1]
