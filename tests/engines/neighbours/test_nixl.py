"""A prefill and a decode server of vLLM, with real NIXL between them. Either may fail over."""

import json
import os
import signal

import pytest

from harness.engines import VLLM, Protected, cpu_environment
from harness.neighbours import with_neighbours
from harness.servers import ROOT, free_port
from tests.engines import kept_kv
from tests.engines.answers import assert_same_answers
from tests.engines.kept_kv import BLOCK, new_salt, prompt_of
from tests.support import metrics

pytestmark = pytest.mark.engine

PROMPT = prompt_of(2 * BLOCK + 40)
TOKENS = 120
CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}


def start(directory, model, venv):
    flags = *VLLM.cpu_flags, "--kv-transfer-config", json.dumps(CONNECTOR | {"engine_id": "typed"})
    channel = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": free_port(),
    }
    env = with_neighbours(cpu_environment(**VLLM.forking, **channel))
    via = venv / "bin" / "llm-recover", "serve", "--"
    return Protected(VLLM, directory, *flags, model=model, env=env, via=via, venv=venv)


def offered_by(prefill):
    """What a router adds to the request for the decode server."""
    salt = new_salt()
    wish = {"do_remote_decode": True, "do_remote_prefill": False}
    body = prefill.request(PROMPT, 1, kv_transfer_params=wish, **salt)
    answer = prefill.http.post("/v1/completions", json=body).raise_for_status().json()
    return {"kv_transfer_params": answer["kv_transfer_params"], **salt}


def transfers(decode):
    return metrics.total(decode, "vllm:nixl_bytes_transferred_count")


@pytest.mark.parametrize("release", ["vllm", pytest.param("vllm-previous", marks=pytest.mark.long)])
def test_a_kill_of_either_server_loses_no_request(release, model, tmp_path, background):
    venv = ROOT / f".venv-{release}"
    with (
        start(tmp_path / "prefill", model, venv) as prefill,
        start(tmp_path / "decode", model, venv) as decode,
    ):
        prefill.wait_for("parked")
        decode.wait_for("parked")
        alone = kept_kv.stream(decode, PROMPT, TOKENS, **new_salt())

        def assert_decodes(offer, faults=None):
            found = kept_kv.stream(decode, PROMPT, TOKENS, faults, **offer)
            assert_same_answers([found[:2]], [alone[:2]])

        first = offered_by(prefill)
        assert_decodes(first)
        assert transfers(decode) == 1
        for replica in (prefill, decode):
            made = [line for line in replica.log.splitlines() if "Creating v1 connector" in line]
            assert {line[:4] for line in made} == {"[e1]"}

        stale = offered_by(prefill)
        prefill.kill_primary()
        assert prefill.wait_for_recovery().path == "shadow"
        fresh = offered_by(prefill)
        before, after = first["kv_transfer_params"], fresh["kv_transfer_params"]
        assert before["remote_port"] == after["remote_port"]
        assert before["remote_engine_id"] != after["remote_engine_id"]
        spared = stale["kv_transfer_params"]["remote_block_ids"][0]
        assert not set(spared) & set(after["remote_block_ids"][0])
        assert_decodes(stale)
        assert_decodes(fresh)
        assert transfers(decode) == 2

        # One request is in mid-stream at the kill, and another has not begun.
        (worker,) = VLLM.workers(decode.wait_for("serving").pids)
        waiting = []

        def stop_then_kill():
            os.kill(worker, signal.SIGSTOP)
            waiting.append(background(assert_decodes, offered_by(prefill)))
            with pytest.raises(TimeoutError):
                waiting[0].result(timeout=1)
            decode.kill_primary()

        assert_decodes(offered_by(prefill), {8: stop_then_kill})
        waiting[0].result()
        recovery = decode.wait_for_recovery()
        assert (recovery.path, recovery.kept_tokens >= len(PROMPT)) == ("shadow", True)
        # The counter goes on from what was last read. The new engine has fetched nothing, since the
        # prefill server may have used those blocks again.
        assert transfers(decode) == 2
        assert_decodes(offered_by(prefill))
        assert transfers(decode) == 3
