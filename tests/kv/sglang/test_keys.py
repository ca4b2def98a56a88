"""On real replicas: who finds a kept slot, and who must not."""

import base64
import re

import pytest

from harness.checkpoints import write_adapter, write_llama
from harness.engines import SGLANG, Protected, cpu_environment
from harness.servers import ROOT
from tests.engines import kept_kv
from tests.engines.kept_kv import cached_tokens, prompt_of
from tests.engines.stream_cases import CHAT
from tests.matrix.checkpoints import write_vision
from tests.matrix.test_on_a_cpu import chat_about, picture

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPT = prompt_of(300)
TOKENS, TOKENS_BEFORE_THE_KILL = 400, 40


def start(directory, write, *flags):
    write(directory / "model")
    flags += *SGLANG.cpu_flags, *kept_kv.FLAGS["sglang"]
    options = {"model": directory / "model", "env": cpu_environment(**SGLANG.forking)}
    return Protected(SGLANG, directory, *flags, via=SGLANG.supervisor, **options)


def fail_over(replica):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    replica.kill_primary()
    return replica.wait_for_recovery(earlier + 1)


def killed_stream(replica, **extra):
    """Returns it with the tokens that the next engine found in its cache, which no client sees."""
    shadow = replica.wait_for("parked")
    echoed = len(PROMPT) if extra.get("echo") else 0
    faults = {echoed + TOKENS_BEFORE_THE_KILL: replica.kill_primary}
    stream = kept_kv.stream(replica, PROMPT, TOKENS, faults, **extra)
    long_hit = re.compile(rf"^\[{shadow.id}\] .*#cached-token: (\d\d\d)", re.MULTILINE)
    return stream, int(replica.wait_until(lambda: long_hit.search(replica.log))[1])


def test_an_adapter_finds_only_what_its_own_weights_computed(tmp_path):
    def load(name, seed):
        path = write_adapter(tmp_path / name, seed, base=tmp_path / "model")
        replica.change_adapter(SGLANG, "load", name, path)

    def cached_for(name):
        return cached_tokens(replica, PROMPT, model=SGLANG.lora_model.format(name))

    with start(tmp_path, write_llama, *SGLANG.lora_flags) as replica:
        replica.wait_for("serving")
        for seed, name in enumerate(["same", "changed", "other"]):
            load(name, seed)
        assert [cached_for("same"), cached_for("changed")] == [0, 0]
        fail_over(replica)
        replica.change_adapter(SGLANG, "unload", "changed")
        load("changed", seed=9)
        assert cached_for("same") == len(PROMPT) - 1
        assert [cached_for("changed"), cached_for("other"), cached_tokens(replica, PROMPT)] == [
            0
        ] * 3

        replica.wait_until(lambda: replica.http.post("/flush_cache").is_success)
        assert fail_over(replica).kept_tokens == 0
        assert cached_for("same") == 0


def test_a_picture_is_found_again_and_another_is_not(tmp_path):
    def look_at(seed):
        url = "data:image/png;base64," + base64.b64encode(picture(seed)).decode()
        answer = replica.http.post(CHAT, json=chat_about(url)).raise_for_status().json()
        scores = [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]
        details = answer["usage"].get("prompt_tokens_details") or {}
        return scores, answer["usage"]["prompt_tokens"] - details.get("cached_tokens", 0)

    template = "--chat-template", ROOT / "tests/matrix/picture_chat.jinja"
    with start(tmp_path, write_vision, *template) as replica:
        replica.wait_for("serving")
        scores, _ = look_at(1)
        fail_over(replica)
        assert look_at(1) == (pytest.approx(scores, abs=1e-3), 1)
        other_scores, computed = look_at(2)
        assert computed > 16  # the picture's tokens
        assert other_scores != pytest.approx(scores, abs=1e-3)


def test_without_the_radix_cache_a_stream_gets_its_own_slots_and_shares_none(tmp_path):
    with start(tmp_path, write_llama, "--disable-radix-cache") as replica:
        replica.wait_for("serving")
        unbroken = kept_kv.stream(replica, PROMPT, TOKENS, cache_salt="the client's")
        stream, found = killed_stream(replica, cache_salt="the client's")
        kept_kv.assert_same_stream(stream, unbroken)
        assert found > len(PROMPT)
        for _ in range(2):
            assert cached_tokens(replica, PROMPT, cache_salt="the client's") == 0


def test_a_resumed_stream_with_its_prompts_log_probabilities_hits_the_cache(tmp_path):
    with start(tmp_path, write_llama) as replica:
        replica.wait_for("serving")
        stream, found = killed_stream(replica, echo=True)
        assert found > len(PROMPT)
        kept_kv.assert_same_stream(stream, kept_kv.stream(replica, PROMPT, TOKENS, echo=True))


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--enable-prefill-weight-versions", "more than keys and values"),
        ("--recover-keep-kv=no", "keep-kv"),
    ],
)
def test_what_is_not_kept_is_computed_again(flag, reason, tmp_path):
    with start(tmp_path, write_llama, flag) as replica:
        replica.wait_for("serving")
        before = kept_kv.stream(replica, PROMPT, 8)
        recovery = fail_over(replica)
        assert (recovery.kept_tokens, reason in recovery.why_none_kept) == (0, True)
        kept_kv.assert_same_stream(kept_kv.stream(replica, PROMPT, 8), before)
