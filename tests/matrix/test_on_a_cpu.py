"""Whole replicas of models that a CPU can compute, against the stock engine."""

import base64
import io
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from harness.engines import ENGINES, NAME, Protected, Stock, cpu_environment
from harness.servers import ROOT, free_port
from tests.engines.answers import answers, assert_same_answers, assert_transformers_agrees
from tests.engines.stream_cases import CHAT
from tests.matrix.cells import ROWS, cell
from tests.support import streams

pytestmark = [pytest.mark.engine, pytest.mark.long]

COMPUTED = [("vllm", "vision"), ("vllm", "mla"), ("vllm", "hybrid"), ("sglang", "vision")]
CELLS = [pytest.param(engine, row, marks=cell(row, "equal")) for engine, row in COMPUTED]
CORRUPTED = "vision"  # that row's first shadow attaches wrongly


def picture(seed):
    file = io.BytesIO()
    Image.frombytes("RGB", (56, 56), random.Random(seed).randbytes(3 * 56 * 56)).save(file, "PNG")
    return file.getvalue()


class Camera(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(picture(self.server.seed))


def assert_a_stream_goes_on_only_with_the_same_picture(replica):
    with (
        ThreadingHTTPServer(("127.0.0.1", free_port()), Camera) as camera,
        streams.serving_engine(replica) as engine,
    ):
        threading.Thread(target=camera.serve_forever, daemon=True).start()
        body = chat_about(f"http://127.0.0.1:{camera.server_port}/") | {"stream": True}
        camera.seed = 1
        unbroken = streams.frames(engine, CHAT, body)
        streams.assert_same_meaning(streams.resumed(engine, CHAT, body, unbroken[:2]), unbroken)
        camera.seed = 2
        assert "medium in its prompt has changed" in streams.refusal(
            engine, CHAT, body, unbroken[:2]
        )
        camera.shutdown()


def chat_about(url):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "It is"}]
    body = {"model": NAME, "messages": [{"role": "user", "content": content}], "max_tokens": 8}
    return body | {"temperature": 0, "logprobs": True, "top_logprobs": 1, "ignore_eos": True}


def describe_picture(server, seed):
    url = "data:image/png;base64," + base64.b64encode(picture(seed)).decode()
    response = server.http.post(CHAT, json=chat_about(url))
    assert response.status_code == 200, response.text
    scored = response.json()["choices"][0]["logprobs"]["content"]
    return [token["token"] for token in scored], [token["logprob"] for token in scored]


@pytest.mark.parametrize(("engine", "name"), CELLS)
def test_the_writer_and_a_promoted_reader_answer_as_stock(engine, name, tmp_path):
    kind, model = ENGINES[engine], tmp_path / "model"
    ROWS[name].write(model)
    flags = *kind.cpu_flags, *ROWS[name].flags(engine, model)
    if name == "hybrid":  # vLLM saves its states in between with a Triton kernel
        flags += ("--no-enable-prefix-caching",)
    pictures = range(2 if name == "vision" else 0)
    if pictures:
        flags += "--chat-template", ROOT / "tests/matrix/picture_chat.jinja"
        flags += "--allowed-media-domains", "127.0.0.1"  # the test's camera

    def ask(server):
        return answers(server) + [describe_picture(server, seed) for seed in pictures]

    options = {"model": model, "env": cpu_environment(**kind.forking)}
    with Stock(kind, tmp_path / "stock", *flags, **options) as stock:
        expected = ask(stock.wait_until_up())
    if pictures:
        assert expected[-1] != expected[-2]
    else:
        assert_transformers_agrees(model, expected)  # which proves our CPU operators

    options["env"]["CORRUPT_READER"] = "e2" if name == CORRUPTED else "none"
    flags += kind.fault_flags
    with Protected(kind, tmp_path, *flags, via=kind.supervisor, **options) as replica:
        replica.expects_alerts = name == CORRUPTED
        replica.wait_for("serving")
        assert_same_answers(ask(replica), expected)
        if name == CORRUPTED:
            assert "e2: it failed the canary" in replica.wait_for_alert()
        shadow = replica.wait_for("parked")
        assert (shadow.id, shadow.started_from) == ("e3" if name == CORRUPTED else "e2", "gms")
        replica.kill_primary()
        assert_same_answers(ask(replica), expected)
        assert replica.wait_for("serving").id == shadow.id
        if pictures:
            assert_a_stream_goes_on_only_with_the_same_picture(replica)
