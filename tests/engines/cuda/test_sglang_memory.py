"""What a shadow of SGLang takes of an 80 GiB simulated GPU, at default sizes and with graphs."""

import re
from types import SimpleNamespace

import pytest

from harness.checkpoints import write_llama
from harness.engines import SGLANG, Protected, Stock, gpu_environment
from llm_recover.system.units import GIB, MIB
from tests.simulated_gpu import H100, SimulatedGpu

pytestmark = [pytest.mark.engine, pytest.mark.long]

# The default kernels for attention, sampling and grammars need packages that are not installed.
FLAGS = (
    *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
    *("--grammar-backend", "none", "--sleep-on-idle"),
)
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_llama(directory, hidden=1024, intermediate=8192)
    return directory


def kv_tokens(server):
    return server.http.get("/server_info").json()["max_total_num_tokens"]


@pytest.fixture(scope="module")
def seen(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("protected")
    gpu = SimulatedGpu(directory / "gpu", card=H100)
    env = gpu_environment("sglang", gpu)
    with Protected(SGLANG, directory, *FLAGS, model=model, env=env, via=SGLANG.supervisor) as r:
        r.wait_for("serving")
        alone = gpu.used_bytes()
        gpu.reset_peak()
        r.wait_for("parked")
        parked, peak = gpu.used_bytes() - alone, gpu.peak_bytes() - alone
        log = r.log
        r.kill_primary()
        path = r.wait_for_recovery().path
        r.complete(PROMPT)
        return SimpleNamespace(
            log=log,
            parked=parked,
            peak=peak,
            path=path,
            tokens=kv_tokens(r),
        )


def logged_budget(log):
    number, unit = re.search(r"1 shadow\(s\) of ([\d.]+) (\w+) each", log).groups()
    return float(number) * {"MiB": MIB, "GiB": GIB}[unit]


def test_a_shadows_budget_is_near_what_it_uses(seen, record_property):
    budget = logged_budget(seen.log)
    record_property(
        "figure",
        f"an SGLang shadow at default sizes: budget {budget / MIB:.0f} MiB, "
        f"peak {seen.peak / MIB:.0f} MiB, parked {seen.parked / MIB:.0f} MiB",
    )
    assert seen.parked <= seen.peak <= budget <= 1.25 * seen.parked


def test_a_shadow_captures_its_graphs_seeing_the_first_engines_free_memory(seen):
    def readings(engine):
        return re.findall(rf"^\[{engine}\] .*?\] (.*?)[. ].*avail mem=([\d.]+)", seen.log, re.M)

    assert re.search(r"^\[e2\] .*Capture target decode CUDA graph end", seen.log, re.M)
    assert len(readings("e1")) > 5
    assert readings("e2") == readings("e1")
    assert seen.path == "shadow"


def test_only_the_budget_is_given_up(seen, model, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100)
    env = gpu_environment("sglang", gpu)
    with Stock(SGLANG, tmp_path, *FLAGS, model=model, env=env) as stock:
        given_up = kv_tokens(stock.wait_until_up()) - seen.tokens
    bytes_per_token = 2 * 2 * 2 * 64 * 2  # layers, keys and values, heads, head size, bfloat16
    assert given_up * bytes_per_token == pytest.approx(logged_budget(seen.log), rel=0.1)
