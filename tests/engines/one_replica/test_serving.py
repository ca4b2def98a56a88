"""While nothing fails, a protected engine is the stock one, and its weights exist once."""

import re
import socket

import httpx
import pytest

from harness import engines
from harness.engines import SGLANG, model_path
from llm_recover.contract.plugin import plugin_for
from llm_recover.engine.refusals import OWN_MEMORY
from sglang_recover import routes as sglang_routes
from tests.engines.answers import PROMPTS, assert_transformers_agrees
from vllm_recover import routes as vllm_routes

pytestmark = pytest.mark.engine

WEIGHT_BYTES = 4 * 134_515_008


def test_without_the_flag_the_plugin_changes_nothing(stock):
    assert not [command for command in stock.commands if re.search("llm.recover |gms_", command)]
    assert not [region for region in stock.regions if "memfd:llm-recover" in region.name]


def test_the_cpu_platform_computes_what_transformers_does(stock):
    assert_transformers_agrees(model_path(), stock.answers)


def test_the_api_key_protects_the_port_and_no_route_is_added(kind, replica, stock):
    assert httpx.get(f"{replica.url}/v1/models", trust_env=False).status_code == 401
    assert replica.http.get("/openapi.json").json()["paths"].keys() == stock.routes
    classes = sglang_routes.CLASSES if kind is SGLANG else vllm_routes.classes()
    assert stock.routes <= {path.replace(":path", "") for path in classes}
    assert replica.http.post("/checkpoint/prepare").status_code in (403, 404)


def test_the_key_is_checked_before_a_large_body_has_come(replica):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 100000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", replica.port), timeout=60) as caller:
        caller.sendall(head + bytes(1000))
        assert caller.recv(12).endswith(b" 401")


def test_the_engine_has_the_gauge_and_the_routes_that_its_plugin_names(kind, replica):
    replica.complete("SGLang makes its gauges with a request", 2)
    command = [kind.name, "serve", "model"]
    service = plugin_for(command).describe(command)
    replica.wait_until(lambda: f"\n{service.queue_gauge}{{" in replica.http.get("/metrics").text)
    for route in service.describing_routes:
        assert replica.http.get(route).status_code == 200


def test_the_engines_own_routes_pass_and_those_that_write_weights_say_why_not(kind, replica, stock):
    refused = replica.http.post(
        "/update_weights_from_disk" if kind is SGLANG else "/update_weights"
    )
    assert refused.status_code == 403
    assert "shared read-only" in refused.text
    assert replica.http.get("/health").status_code == 200
    sleep = replica.http.post("/release_memory_occupation" if kind is SGLANG else "/sleep")
    assert sleep.status_code == 403
    assert OWN_MEMORY in sleep.text
    if kind is SGLANG:
        assert "needs files" in replica.http.post("/load_lora_adapter_from_tensors").text
        sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        request = {"text": PROMPTS[0], "sampling_params": sampling}
        text = replica.http.post("/generate", json=request).json()["text"]
        assert text == "".join(stock.answers[0][0])


def test_both_engines_map_one_copy_of_the_weights_and_the_shadow_has_no_kv(kind, replica):
    shadow = kind.workers(replica.wait_for("parked").pids)[0]
    primary = kind.workers(replica.wait_for("serving").pids)[0]
    committed = replica.wait_until(lambda: replica.status().gms.committed_bytes)
    assert WEIGHT_BYTES <= committed <= 1.05 * WEIGHT_BYTES
    mapped = [engines.weight_regions(pid) for pid in (primary, shadow)]
    assert [sum(region.size for region in regions) for regions in mapped] == [committed] * 2
    assert sum(region.pss for regions in mapped for region in regions) <= committed
    assert engines.kv_regions(primary)
    assert not engines.kv_regions(shadow)
