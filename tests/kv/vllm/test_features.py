"""What vLLM's keys must name, on real replicas of a tiny model that sees pictures."""

import base64
from contextlib import contextmanager

import pytest

from harness.engines import VLLM, Protected, Stock, cpu_environment
from harness.servers import ROOT
from tests.engines import kept_kv
from tests.engines.cuda.test_vllm_cuda import ask_worker
from tests.engines.kept_kv import BLOCK, cached_tokens, prompt_of
from tests.engines.stream_cases import CHAT, COMPLETIONS
from tests.matrix.checkpoints import write_vision
from tests.matrix.test_on_a_cpu import chat_about, picture
from tests.support import streams

pytestmark = [pytest.mark.engine, pytest.mark.long]

FLAGS = (
    *VLLM.cpu_flags,
    *VLLM.fault_flags,
    *kept_kv.FLAGS["vllm"],
    *("--chat-template", ROOT / "tests/matrix/picture_chat.jinja"),
    *("--prefix-caching-hash-algo", "xxhash"),  # which each process seeds at random
    *("--mm-processor-cache-gb", "0"),  # without any cache, vLLM names pictures by a counter
)
PROMPT = prompt_of(2 * BLOCK + 8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_vision(directory := tmp_path_factory.mktemp("model"))
    return directory


@contextmanager
def started(server_class, model, directory, *flags):
    env = cpu_environment(VLLM_SERVER_DEV_MODE=1, **VLLM.forking)
    via = VLLM.supervisor if server_class is Protected else ()
    with server_class(VLLM, directory, *FLAGS, *flags, model=model, env=env, via=via) as server:
        yield server.wait_until_up()


def chat(seed):
    body = chat_about("data:image/png;base64," + base64.b64encode(picture(seed)).decode())
    body["messages"][0]["content"][1]["text"] = "It is a picture. " * 30
    return body


def usage_of(server, path, body):
    return server.http.post(path, json=body).raise_for_status().json()["usage"]


def fail_over(replica):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    replica.kill_primary()
    return replica.wait_for_recovery(earlier + 1)


def hits_when_resumed_after_a_failover(replica, requests):
    """Each request's stream is cut after two events, and must then go on as the unbroken one."""
    with streams.serving_engine(replica) as engine:
        unbroken = [streams.frames(engine, *request) for request in requests]
    fail_over(replica)
    earlier = len(ask_worker(replica, "describe_hits"))
    with streams.serving_engine(replica) as engine:
        for request, whole in zip(requests, unbroken, strict=True):
            streams.assert_same_meaning(streams.resumed(engine, *request, whole[:2]), whole)
    return ask_worker(replica, "describe_hits")[earlier:]


@pytest.fixture(scope="class")
def replica(model, tmp_path_factory):
    with started(Protected, model, tmp_path_factory.mktemp("caching")) as replica:
        yield replica


class TestWithPrefixCaching:
    def test_only_the_same_picture_finds_its_blocks(self, replica):
        def cached(seed):
            return usage_of(replica, CHAT, chat(seed))["prompt_tokens_details"]["cached_tokens"]

        assert cached(1) == 0
        fail_over(replica)
        assert (cached(2), cached(1)) == (0, BLOCK)

    def test_a_stream_that_scored_its_prompt_resumes_from_the_cache(self, replica):
        body = replica.request(PROMPT, 200, stream=True, echo=True, logprobs=1)
        assert hits_when_resumed_after_a_failover(replica, [(COMPLETIONS, body)]) == [2 * BLOCK]

    def test_a_cache_that_was_reset_stays_empty(self, replica):
        cached_tokens(replica, PROMPT)
        replica.http.post("/reset_prefix_cache").raise_for_status()
        assert fail_over(replica).kept_tokens == 0
        assert cached_tokens(replica, PROMPT) == 0


def test_without_prefix_caching_a_request_gets_its_own_blocks_and_shares_none(model, tmp_path):
    def answers(server):
        twice = [server.request(PROMPT, 4, n=2, temperature=1.0, top_k=1)] * 2
        usages = [usage_of(server, COMPLETIONS, body) for body in twice]
        return kept_kv.stream(server, PROMPT, 8), usages

    with started(Stock, model, tmp_path / "stock", "--no-enable-prefix-caching") as stock:
        expected = answers(stock)
    with started(Protected, model, tmp_path, "--no-enable-prefix-caching") as replica:
        assert answers(replica) == expected
        assert not any(ask_worker(replica, "describe_hits"))
        long_answer = {"stream": True, "max_tokens": 200}
        requests = [(COMPLETIONS, replica.request(PROMPT, 0, logprobs=1) | long_answer)]
        requests += [(CHAT, chat(seed) | long_answer) for seed in (1, 2)]
        assert hits_when_resumed_after_a_failover(replica, requests) == [2 * BLOCK, BLOCK, BLOCK]
        earlier = len(ask_worker(replica, "describe_hits"))
        assert answers(replica) == expected
        assert not any(ask_worker(replica, "describe_hits")[earlier:])
