"""What is set through a real engine's routes is still set after a kill."""

import json
import time

import pytest

from harness.checkpoints import write_llama
from harness.engines import API_KEY, SGLANG, VLLM, Protected, cpu_environment

pytestmark = pytest.mark.engine


def start(kind, tmp_path, *flags, **variables):
    write_llama(tmp_path / "model")
    options = {"env": cpu_environment(**kind.forking, **variables), "via": kind.supervisor}
    return Protected(kind, tmp_path, *kind.cpu_flags, *flags, model=tmp_path / "model", **options)


def post(replica, path, **body):
    response = replica.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return json.loads(response.text or "null")


def generate_in(replica, session):
    body = {"text": "Hello", "sampling_params": {"max_new_tokens": 2}}
    return replica.http.post("/generate", json=body | {"session_params": {"id": session}})


def test_sglang_stays_paused_and_silent_and_keeps_its_version(tmp_path, background):
    with start(SGLANG, tmp_path, "--log-requests", "--admin-api-key", API_KEY) as replica:
        replica.wait_for("parked")
        replica.complete("while it is on")
        replica.wait_until(lambda: "while it is on" in replica.log)
        post(replica, "/configure_logging", log_requests=False)
        post(replica, "/configure_logging", log_requests_level=3)
        post(replica, "/update_weight_version", new_version="seventh")
        assert post(replica, "/set_internal_state", server_args={"max_running_requests_cap": 3})[0]
        unused, used = (post(replica, "/open_session", capacity_of_str_len=99) for _ in range(2))
        assert generate_in(replica, used).status_code == 200
        assert "would lack the history of an open session" in replica.hand_over().stderr
        post(replica, "/pause_generation", mode="in_place")

        replica.kill_primary()
        assert replica.wait_for_recovery().path == "shadow"
        answer = background(replica.complete, "after the kill", 2)
        time.sleep(2)  # nothing shows that a request is waiting; it would take milliseconds
        assert not answer.done()
        post(replica, "/continue_generation")
        assert answer.result()["text"]
        assert replica.http.get("/model_info").json()["weight_version"] == "seventh"
        assert replica.http.get("/model_info").json()["model_path"] == str(tmp_path / "model")
        assert generate_in(replica, unused).status_code == 200
        assert "does not exist" in generate_in(replica, used).text
        assert replica.http.post("/dumper/configure").status_code == 403
    assert "after the kill" not in replica.log


@pytest.mark.long
def test_vllm_stays_paused_and_keeps_its_version(tmp_path):
    with start(VLLM, tmp_path, VLLM_SERVER_DEV_MODE=1) as replica:
        replica.wait_for("parked")
        post(replica, "/update_weight_version", new_version="seventh")
        post(replica, "/pause?mode=keep")
        assert replica.http.post("/collective_rpc", json={"method": "sleep"}).status_code == 403
        replica.kill_primary()
        assert replica.wait_for_recovery().path == "shadow"
        assert replica.http.get("/is_paused").json() == {"is_paused": True}
        assert replica.http.get("/weight_info").json() == {"weight_version": "seventh"}
        post(replica, "/resume")
        assert replica.complete("Hello", 2)["text"]
