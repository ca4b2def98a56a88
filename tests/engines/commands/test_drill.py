"""`llm-recover drill` with the real engines, on a CPU and on the simulated GPU."""

import socket
import tempfile

import pytest
import trustme
import yaml

from harness.checkpoints import write_llama
from harness.engines import SGLANG, VLLM, cpu_environment, gpu_environment, model_path
from llm_recover.system.units import GIB
from tests.simulated_gpu import SimulatedGpu
from tests.support.drills import assert_passed, drill

pytestmark = pytest.mark.engine

LONG = pytest.mark.long
GPU_FLAGS = {
    "vllm": ("--enforce-eager", "--max-model-len", "1024", "--max-num-seqs", "8"),
    "sglang": (
        *("--attention-backend", "triton", "--sampling-backend", "pytorch", "--dtype", "float32"),
        *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
        *("--grammar-backend", "none", "--context-length", "1024", "--max-running-requests", "8"),
        *("--chunked-prefill-size", "256", "--mem-fraction-static", "0.85", "--sleep-on-idle"),
    ),
}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    write_llama(directory)
    return directory


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def run_drill(kind, model, port, *flags, env):
    return drill(kind.command(model, port, *flags), env, program=kind.supervisor[0])


@pytest.mark.parametrize(
    ("kind", "short_context"),
    [
        pytest.param(VLLM, ("--max-model-len", 64), id="vllm"),
        pytest.param(SGLANG, ("--context-length", 64), id="sglang", marks=LONG),
    ],
)
def test_a_production_command_passes(kind, short_context, tiny_model, taken_port, tmp_path):
    """With a key, TLS, a short context, and recovery turned on in every way."""
    certificate = trustme.CA().issue_cert("llm.example")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    config = {"ssl-certfile": str(tmp_path / "cert.pem"), "ssl-keyfile": str(tmp_path / "key.pem")}
    config |= {"recover-dir": str(tmp_path / "live"), "recover-hang-timeout": 300}
    if kind is VLLM:
        config |= {"uds": str(tmp_path / "live.sock"), "ssl-cert-reqs": 2}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    flags = *kind.cpu_flags, *short_context, *kind.switch, "--config", tmp_path / "config.yaml"
    flags += ("--enable-ssl-refresh",)
    env = cpu_environment(LLM_RECOVER=1, **kind.forking)
    report = run_drill(kind, tiny_model, taken_port, *flags, env=env)
    assert_passed(report)
    assert report.stock_kv_tokens > 0
    assert report.kv_tokens_given_up == 0
    assert list(tmp_path.glob("live*")) == []


@LONG
def test_a_trained_model_passes_on_a_cpu(kind, taken_port, record_property):
    report = run_drill(kind, model_path(), taken_port, *kind.cpu_flags, env=cpu_environment())
    assert_passed(report)
    assert report.tolerance < 0.01
    assert report.recoveries[0]["kept_tokens"] > report.long_prompt_tokens > 300
    pause, restart = report.pause_seconds[0], report.restart_seconds
    record_property(
        "figure", f"{kind.name}'s drill: a pause of {pause:.1f} s, a restart {restart:.0f} s"
    )


@LONG
def test_a_shadow_with_a_wrong_weight_fails(kind, tiny_model, taken_port):
    env = cpu_environment(CORRUPT_READER="e2", **kind.forking)
    report = run_drill(kind, tiny_model, taken_port, *kind.cpu_flags, *kind.fault_flags, env=env)
    assert not report.passed
    assert "e2: it failed the canary: a log-probability is" in report.problems[0]


@LONG
def test_it_passes_on_the_simulated_gpu(kind, tiny_model, taken_port, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", 6 * GIB, computes=kind.name == "sglang")
    # All simulated GPUs have one UUID, so another test's replica must not be found.
    with tempfile.TemporaryDirectory(dir="/tmp") as own_folder:
        env = gpu_environment(kind.name, gpu, TMPDIR=own_folder)
        report = run_drill(kind, tiny_model, taken_port, *GPU_FLAGS[kind.name], env=env)
    assert_passed(report)
    assert gpu.context_bytes < report.shadow_device_bytes < GIB
    assert 0 < report.kv_tokens_given_up < report.stock_kv_tokens / 2
    assert gpu.used_bytes() == 0
