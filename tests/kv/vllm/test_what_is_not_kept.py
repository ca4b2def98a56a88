"""What a key cannot name is not found again, and what a change of pages would lose is refused."""

from types import SimpleNamespace

import pytest

from llm_recover.errors import UsageError
from tests.plugins.test_vllm_warm_up_blocks import make_group

pytestmark = pytest.mark.slow  # importing vLLM is


def salt_in(engine, adapter_path, salt, monkeypatch):
    from vllm_recover.server import cache_keys

    line = SimpleNamespace(assignment=SimpleNamespace(engine=engine))
    monkeypatch.setattr(cache_keys.lifeline, "join", lambda role: line)
    request = SimpleNamespace(cache_salt=salt, lora_request=SimpleNamespace(lora_path=adapter_path))
    cache_keys.add_salt(request, state=None, has_output=False)
    return request.cache_salt


@pytest.mark.parametrize(
    ("path", "different_salts"), [("/run/pinned-12/disk/adapters/a", 2), ("/adapters/a", 4)]
)
def test_only_a_pinned_adapter_has_the_same_keys_in_two_engines(path, different_salts, monkeypatch):
    salts = {
        salt_in(engine, path, salt, monkeypatch) for engine in ("e1", "e2") for salt in (None, "a")
    }
    assert len(salts) == different_salts


def test_static_attention_sinks_are_refused():
    from vllm_recover.refusals import check_kv_cache

    check_kv_cache([make_group("layer", "FullAttentionManager", 16, 0, True)])
    with pytest.raises(UsageError, match="static attention sinks"):
        check_kv_cache([make_group("layer", "SinkFullAttentionManager", 16, 0, True)])
