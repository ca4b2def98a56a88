"""Models that embed, rerank or classify answer as stock does, across a failover."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from harness.checkpoints import write_llama
from harness.engines import NAME, SGLANG, VLLM, Protected, Stock, cpu_environment

pytestmark = pytest.mark.engine

TEXTS = ["The Rhine flows into the North Sea.", "Bread needs flour, water and time. " * 20]
FLAGS = {
    "vllm": "--runner pooling --dtype float32 --max-model-len 256 --max-num-seqs 8",
    "sglang": """--is-embedding --dtype float32 --device cpu --context-length 256 --sleep-on-idle
        --max-total-tokens 4096 --mem-fraction-static 0.5 --disable-overlap-schedule""",
}
SGLANG_ENCODER_FLAGS = "--disable-radix-cache", "--chunked-prefill-size", "-1"
MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def embeddings(server):
    response = server.http.post("/v1/embeddings", json={"model": NAME, "input": TEXTS})
    return [entry["embedding"] for entry in response.raise_for_status().json()["data"]]


def scores(server):
    body = {"model": NAME, "query": "Where does the Rhine end?", "documents": TEXTS}
    answer = server.http.post("/v1/rerank", json=body).raise_for_status().json()
    if isinstance(answer, list):  # SGLang's
        return [entry["score"] for entry in answer]
    return [entry["relevance_score"] for entry in answer["results"]]


def model_of(name, directory):
    if name == "decoder":  # which has a KV cache
        write_llama(directory)
        return directory
    patterns = ["*.json", "model.safetensors", "vocab.txt"]
    return snapshot_download(MODELS[name], allow_patterns=patterns, ignore_patterns=["o*/*"])


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(
            kind, name, id=f"{kind.name}-{name}", marks=() if is_short else pytest.mark.long
        )
        for kind in (VLLM, SGLANG)
        for name in (*MODELS, "decoder")
        for is_short in [(kind, name) == (VLLM, "embedder")]
    ],
)
def test_a_request_in_flight_and_later_ones_get_stocks_numbers(kind, name, tmp_path):
    ask = scores if name == "reranker" else embeddings
    flags = FLAGS[kind.name].split()
    if kind is SGLANG and name != "decoder":
        flags += SGLANG_ENCODER_FLAGS
    options = {"model": model_of(name, tmp_path / "model"), "env": cpu_environment(**kind.forking)}
    with Stock(kind, tmp_path / "stock", *flags, **options) as stock:
        expected = ask(stock.wait_until_up())
    assert not np.allclose(*expected, atol=1e-2)

    with Protected(kind, tmp_path, *flags, via=kind.supervisor, **options) as replica:
        replica.wait_for("parked")
        np.testing.assert_allclose(ask(replica), expected, atol=1e-4)
        (worker,) = kind.workers(replica.wait_for("serving").pids)
        os.kill(worker, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            in_flight = pool.submit(ask, replica)
            with pytest.raises(TimeoutError):
                in_flight.result(timeout=1)
            os.kill(worker, signal.SIGKILL)
        np.testing.assert_allclose(in_flight.result(), expected, atol=1e-4)
        assert replica.wait_for_recovery().path == "shadow"
        np.testing.assert_allclose(ask(replica), expected, atol=1e-4)
