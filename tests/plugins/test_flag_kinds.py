"""What the plugins claim of their engines' flags and models, for a reload."""

import re
from types import SimpleNamespace

import pytest

from harness.servers import ROOT
from llm_recover.contract.plugin import plugin_for
from llm_recover.coupling import review
from llm_recover.engine.rank import context
from llm_recover.policy.changes import Changes
from sglang_recover.command import SERVE_COMMAND as SGLANG
from vllm_recover.command import SERVE_COMMAND as VLLM


def service_of(*command):
    return plugin_for(command).describe(command)


@pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=lambda engine: engine.name)
def test_each_flag_is_the_engines_and_has_one_kind(engine):
    kinds = service_of(engine.distribution, "serve", "m").flag_kinds
    named = [*kinds.fixed, *kinds.of_model, *kinds.of_text, *kinds.harmless, kinds.context]
    known = review.recorded(engine.coupling, engine.coupling.releases[-1]).flags
    assert [flag for flag in named if flag.startswith("--") and flag not in known] == []
    assert len(set(named)) == len(named)


def test_keys_and_names_come_from_flags_a_file_or_the_variable(tmp_path):
    (config := tmp_path / "c.yaml").write_text("served-model-name: [a, b]\napi-key: 'x,y'")
    from_file = service_of("vllm", "serve", "m", "--config", str(config)).identity_in({})
    assert (from_file.keys, from_file.names) == (["x,y"], ["a", "b"])
    plain = service_of("vllm", "serve", "m").identity_in({"VLLM_API_KEY": "k"})
    assert (plain.keys, plain.names) == (["k"], ["m"])


@pytest.mark.slow  # `make check` installs only one engine
@pytest.mark.parametrize(
    ("venv", "models"),
    [
        ("vllm", "vllm/model_executor/models"),
        ("vllm-previous", "vllm/model_executor/models"),
        ("sglang", "sglang/srt/models"),
    ],
)
def test_no_model_that_we_call_blind_reads_the_context(venv, models):
    (folder,) = ROOT.glob(f".venv-{venv}/lib/*/site-packages/{models}")
    for name in context.BLIND_MODELS:
        assert not re.search("max_model_len|context_len", (folder / f"{name}.py").read_text()), name


@pytest.mark.parametrize(
    ("model_type", "rope_type", "has_draft", "seen"),
    [
        ("llama", "llama3", False, None),
        ("llama", "longrope", False, 4096),
        ("llama", "dynamic", False, 4096),
        ("llama", "default", True, 4096),
        ("phi3", "default", False, 4096),
    ],
)
def test_a_context_counts_unless_it_is_known_not_to(model_type, rope_type, has_draft, seen):
    configuration = SimpleNamespace(model_type=model_type, rope_parameters={"rope_type": rope_type})
    assert context.as_seen_by(configuration, 4096, has_draft) == seen


LONGER = {"context": "--length", "has_longer_context": True}


@pytest.mark.parametrize(
    ("changes", "is_same_model", "keeps_kv", "moves_requests"),
    [
        (Changes(), True, True, True),
        (Changes(**LONGER), True, True, True),
        (Changes(context="--length"), True, True, False),
        (Changes(**LONGER, has_same_weights=False), False, False, False),
        (Changes(of_text=["--template"]), True, True, False),
        (Changes(unknown=["--flag"]), True, False, False),
        (Changes(has_same_weights=False), True, False, False),
        (Changes(has_same_kv_size=False), True, False, False),
        (Changes(of_model=["--dtype"]), False, False, False),
    ],
)
def test_what_outlasts_each_change(changes, is_same_model, keeps_kv, moves_requests):
    found = changes.is_same_model, not changes.why_no_kv, not changes.why_requests_stay
    assert found == (is_same_model, keeps_kv, moves_requests)
