"""Whisper transcribes as stock does, across a failover. Its audio libraries are neighbours."""

import os
import signal

import pytest
from huggingface_hub import snapshot_download

from harness.engines import NAME, Protected, Stock, cpu_environment
from harness.neighbours import with_neighbours
from llm_recover.engine.server import speech

pytestmark = [pytest.mark.engine, pytest.mark.long]

FLAGS = {
    "vllm": "--dtype float32 --max-num-seqs 4 --kv-cache-memory-bytes 268435456",
    "sglang": """--dtype float32 --device cpu --max-total-tokens 8192 --mem-fraction-static 0.5
        --disable-overlap-schedule --grammar-backend none --sleep-on-idle""",
}


@pytest.fixture(scope="session")
def whisper():
    """Its scope puts it ahead of the network that has no route out."""
    patterns = ["*.json", "model.safetensors", "*.txt"]
    return snapshot_download("openai/whisper-tiny", allow_patterns=patterns)


def transcript(server):
    form = {"model": NAME, "language": "en", "temperature": "0"}
    sound = {"file": ("tone.wav", speech.wav_file())}
    answer = server.http.post("/v1/audio/transcriptions", files=sound, data=form)
    return answer.raise_for_status().json()["text"]


def test_a_request_in_flight_and_a_later_one_get_stocks_text(whisper, kind, tmp_path, background):
    flags = FLAGS[kind.name].split()
    options = {"model": whisper, "env": with_neighbours(cpu_environment(**kind.forking))}
    with Stock(kind, tmp_path / "stock", *flags, **options) as stock:
        expected = transcript(stock.wait_until_up())
    assert expected.strip()

    with Protected(kind, tmp_path, *flags, via=kind.supervisor, **options) as replica:
        replica.wait_for("parked")
        (worker,) = kind.workers(replica.wait_for("serving").pids)
        os.kill(worker, signal.SIGSTOP)
        in_flight = background(transcript, replica)
        with pytest.raises(TimeoutError):
            in_flight.result(timeout=1)
        os.kill(worker, signal.SIGKILL)
        assert in_flight.result() == expected
        assert replica.wait_for_recovery().path == "shadow"
        assert transcript(replica) == expected
