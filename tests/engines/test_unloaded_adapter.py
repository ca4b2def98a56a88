"""A request finishes after a failover though its LoRA adapter was unloaded under it."""

import json

import pytest

from harness.checkpoints import write_adapter
from harness.engines import SGLANG, Protected, cpu_environment

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPT, TOKENS = "The capital of France is", 60


def test_a_stream_keeps_an_adapter_that_is_unloaded(kind, tmp_path, background):
    flags = *kind.cpu_flags, *kind.lora_flags
    env = cpu_environment(**kind.forking)
    model = kind.lora_model.format("pirate")
    with Protected(kind, tmp_path / "replica", *flags, env=env, via=kind.supervisor) as replica:
        replica.wait_for("parked")
        replica.change_adapter(kind, "load", "pirate", write_adapter(tmp_path / "adapter"))
        unbroken = replica.complete(PROMPT, TOKENS, model=model)["text"]
        assert unbroken != replica.complete(PROMPT, TOKENS)["text"]
        body = replica.request(PROMPT, TOKENS, model=model, stream=True)
        pieces = []
        with replica.http.stream("POST", "/v1/completions", json=body) as response:
            for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
                pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                if len(pieces) == 1:
                    unloading = background(replica.change_adapter, kind, "unload", "pirate")
                    if kind is SGLANG:  # its unloading waits for the stream
                        replica.wait_until(lambda: "Start unload" in replica.log)
                    else:
                        unloading.result()
                    replica.kill_primary()
        assert "".join(pieces) == unbroken
        assert replica.wait_for_recovery().path == "shadow"
        unloading.result()
        assert "pirate" not in replica.http.get("/v1/models").text
        if kind is not SGLANG:  # which loads an adapter again for a request that names it
            assert replica.http.post("/v1/completions", json=body).status_code == 404
