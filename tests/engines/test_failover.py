"""One replica of a real engine and a real model, failed over again and again."""

import os
import re
import shutil
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from harness import engines
from harness.engines import SGLANG, Protected, cpu_environment, model_path
from llm_recover.engine.refusals import OWN_MEMORY
from sglang_recover import routes as sglang_routes
from tests.engines.answers import PROMPTS, assert_answers_like, assert_transformers_agrees
from tests.matrix.cells import cell
from tests.support.metrics import scrape
from vllm_recover import routes as vllm_routes

pytestmark = pytest.mark.engine

WEIGHT_BYTES = 4 * 134_515_008


def volatile_files(processes):
    """The sockets and the files in /dev/shm that these processes use."""
    names = [region.name for process in processes for region in engines.regions(process.pid)]
    names = [name for name in names if name.startswith("/dev/shm/")]
    names += [link.laddr for process in processes for link in process.net_connections("unix")]
    return {Path(name) for name in names if name.startswith("/") and Path(name).exists()}


@pytest.fixture(scope="module")
def replica(kind, stock, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replica")
    model = shutil.copytree(model_path(), directory / "model")
    flags = *kind.cpu_flags, *kind.fault_flags, *kind.switch
    (config := directory / "config.yaml").write_text(
        "recover-shadows: 1\nrecover-shadow-memory: 4GiB\nrecover-wait-for-shadow: no\n"
        "recover-snapshot-compression: 1\nrecover-snapshot-dir:\n"
    )
    with Protected(kind, directory, *flags, "--config", config, model=model) as server:
        server.wait_for("serving")
        # No later engine can have read its weights from disk.
        (model / "model.safetensors").unlink()
        yield server


def fail_and_check(replica, stock, fail):
    """The shadow takes over, and the very next request is answered as by the stock engine."""
    shadow, primary = replica.wait_for("parked"), replica.wait_for("serving")
    earlier = len(replica.status().recoveries)
    files = volatile_files([psutil.Process(pid) for pid in primary.pids])
    assert any(file.is_relative_to("/dev/shm") for file in files)
    fail(primary)
    assert_answers_like(replica, stock.answers)
    (recovery,) = replica.status().recoveries[earlier:]
    assert (recovery.cause, recovery.path) == ("exit", "shadow")
    assert (replica.wait_for("serving").id, shadow.started_from) == (shadow.id, "gms")
    replica.wait_until(lambda: not any(map(psutil.pid_exists, primary.pids)))
    replica.wait_until(lambda: not any(file.exists() for file in files))
    recoveries = scrape(replica)["llm_recover_recoveries_total", "exit", "shadow"]
    assert recoveries == earlier + 1
    return recovery


def test_without_the_flag_the_plugin_changes_nothing(stock):
    assert not [command for command in stock.commands if re.search("llm.recover |gms_", command)]
    assert not [region for region in stock.regions if "memfd:llm-recover" in region.name]


def test_the_cpu_platform_computes_what_transformers_does(stock):
    assert_transformers_agrees(model_path(), stock.answers)


def test_the_primary_answers_as_the_stock_engine(replica, stock):
    assert_answers_like(replica, stock.answers)
    assert replica.wait_for("serving").started_from == "cold"


def test_the_api_key_protects_the_port_and_no_route_is_added(kind, replica, stock):
    assert httpx.get(f"{replica.url}/v1/models", trust_env=False).status_code == 401
    assert replica.http.get("/openapi.json").json()["paths"].keys() == stock.routes
    classes = sglang_routes.CLASSES if kind is SGLANG else vllm_routes.classes()
    assert stock.routes <= {path.replace(":path", "") for path in classes}
    assert replica.http.post("/checkpoint/prepare").status_code in (403, 404)


def test_the_engines_own_routes_pass_and_those_that_write_weights_say_why_not(kind, replica, stock):
    refused = replica.http.post(
        "/update_weights_from_disk" if kind is SGLANG else "/update_weights"
    )
    assert (refused.status_code, "shared read-only" in refused.text) == (403, True)
    assert replica.http.get("/health").status_code == 200
    sleep = replica.http.post("/release_memory_occupation" if kind is SGLANG else "/sleep")
    assert (sleep.status_code, OWN_MEMORY in sleep.text) == (403, True)
    if kind is SGLANG:
        assert "needs files" in replica.http.post("/load_lora_adapter_from_tensors").text
        sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        request = {"text": PROMPTS[0], "sampling_params": sampling}
        text = replica.http.post("/generate", json=request).json()["text"]
        assert text == "".join(stock.answers[0][0])


def test_a_disconnect_cancels_the_request(replica):
    def running():
        metrics = replica.http.get("/metrics").text
        return any(
            map(float, re.findall(r"num_(?:requests_running|running_reqs)\{.* (\S+)", metrics))
        )

    request = replica.request("Go on:", 1000, stream=True)
    with replica.http.stream("POST", "/v1/completions", json=request) as response:
        events = response.iter_lines()
        next(events)
        replica.wait_until(running)
    replica.wait_until(lambda: not running(), timeout=10)  # 1000 tokens would take far longer


def test_both_engines_map_one_copy_of_the_weights_and_the_shadow_has_no_kv(kind, replica):
    shadow, primary = (kind.workers(replica.wait_for(s).pids)[0] for s in ("parked", "serving"))
    committed = replica.status().gms.committed_bytes
    assert WEIGHT_BYTES <= committed <= 1.05 * WEIGHT_BYTES
    mapped = [engines.weight_regions(pid) for pid in (primary, shadow)]
    assert [sum(region.size for region in regions) for regions in mapped] == [committed] * 2
    assert sum(region.pss for regions in mapped for region in regions) <= committed
    assert engines.kv_regions(primary)
    assert not engines.kv_regions(shadow)


@cell("dense", "equal")
def test_one_process_ends_and_a_shadow_from_gms_serves(replica, stock):
    def terminate(primary):
        assert len(primary.pids) == 3
        os.kill(primary.pids[2], signal.SIGTERM)

    fail_and_check(replica, stock, terminate)


def test_with_no_shadow_left_the_gms_rung_answers_the_held_request(replica, stock):
    earlier = len(replica.status().recoveries)
    replica.kill_all_engines()
    assert_answers_like(replica, stock.answers)
    assert [recovery.path for recovery in replica.status().recoveries[earlier:]] == ["gms"]


def test_sigterm_drains_and_leaves_nothing(replica):
    replica.wait_until(lambda: [e for e in replica.engines("starting") if e.pids[1:]], 600)
    processes = replica.processes()
    files = volatile_files([psutil.Process(pid) for pid in replica.wait_for("serving").pids])
    request = replica.request("Go on:", 30, stream=True)
    with replica.http.stream("POST", "/v1/completions", json=request) as response:
        events = filter(None, response.iter_lines())
        next(events)
        replica.process.terminate()
        rest = list(events)
    assert rest[-1] == "data: [DONE]"
    assert '"finish_reason":"length"' in rest[-2]
    assert replica.process.wait(60) == 0
    assert not [process for process in processes if process.is_running()]
    assert [path.name for path in replica.run_dir.iterdir()] in ([], ["last-failure.log"])
    assert not [file for file in files if file.exists()]


def test_a_bad_model_fails_once_with_the_engines_own_message(kind, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "no-such-architecture"}')
    env = cpu_environment(LLM_RECOVER=1)
    with Protected(kind, tmp_path / "replica", *kind.cpu_flags, model=tmp_path, env=env) as server:
        assert server.process.wait(300) != 0
    assert "no-such-architecture" in server.log
    assert re.findall(r"starting (e\d+)", server.log) == ["e1"]
