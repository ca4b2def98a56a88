"""Seeded kills of vLLM's real scheduler and worker change no log-probability. See `lives`."""

import json

import pytest

from harness.engines import cpu_environment
from harness.servers import ROOT, run

pytestmark = pytest.mark.engine

INVARIANTS = "publish late", "withdraw early", "the fence", "the same pages", "the verdict"


def counts_of(directory, model, cases, venv="vllm"):
    arguments = [f"{case}={lives}" for case, lives in cases.items()]
    command = ROOT / f".venv-{venv}/bin/python", "-m", "tests.kv.vllm.lives", model, directory
    env = cpu_environment(VLLM_ENABLE_V1_MULTIPROCESSING=0)
    result = run(*command, *arguments, env=env, timeout=3000)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return json.loads((directory / "counts.json").read_text())


def assert_sound(counts):
    faults = "wrong tokens", "wrong log-probabilities", "NaNs after an adoption"
    assert [fault for fault in faults if counts[fault]] == [], counts
    assert counts["of which cached"] > counts["resumed tokens"] / 3, counts
    assert all(counts[name] for name in ("tokens", "kills in an adoption", "kept after a scribble"))


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    cases = {"at lines": 32, "the same keys": 6} | dict.fromkeys(INVARIANTS, 200)
    return counts_of(tmp_path_factory.mktemp("lives"), "dense", cases)


def test_no_log_probability_differs_and_the_cache_is_hit(counts):
    assert_sound(counts["at lines"])


@pytest.mark.parametrize("invariant", INVARIANTS)
def test_a_broken_invariant_is_found(counts, invariant):
    assert counts[invariant]["wrong log-probabilities"]


def test_without_the_first_engines_hash_seed_nothing_is_hit(counts):
    assert (
        counts["the same keys"]["of which cached"] < counts["the same keys"]["resumed tokens"] / 3
    )


@pytest.mark.long
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("model", "venv", "kills"),
    [
        ("dense", "vllm", 2000),
        ("window", "vllm", 200),
        ("speculation", "vllm", 200),
        ("dense", "vllm-previous", 200),
    ],
)
def test_many_kills(tmp_path, record_property, model, venv, kills):
    counts = counts_of(tmp_path, model, {"also at times": kills}, venv)["also at times"]
    record_property("figure", f"{kills} kills of {venv}, {model}: {counts}")
    assert_sound(counts)
