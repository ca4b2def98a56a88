"""The table is true at every moment, also with asynchronous scheduling, which a CPU never has."""

from collections import Counter

import pytest

pytestmark = pytest.mark.slow  # importing vLLM is

SEEDS = range(8)
FAULTS = "false rows", "false checksums", "rows that outlived a reset"
CASES = {
    "one step at a time": {"steps_in_flight": 1},
    "asynchronous": {},
    "three steps in flight": {"steps_in_flight": 3},
    "by priority": {"policy": "priority", "long_prefill_token_threshold": 8},
    "a sliding window": {"layers": ("full", "window"), "retention": 8},
    "a hybrid": {"layers": ("full", "state")},
    "a hybrid with every checkpoint": {"layers": ("full", "state"), "retention": None},
}


def play(**options):
    from tests.kv.vllm.lagging_device import Run

    return sum((Run(seed, **options).play() for seed in SEEDS), Counter())


@pytest.mark.parametrize("name", CASES)
def test_every_sealed_row_is_true(name):
    seen = play(**CASES[name])
    assert [fault for fault in (*FAULTS, "idle rows without a checksum") if seen[fault]] == []
    rows = [f"{kind} rows" for kind in CASES[name].get("layers", ["full"])]
    assert all(seen[what] for what in (*rows, "checksums", "pre-emptions", "resets")), seen


def seal_when_its_own_step_reports(recorder, step, output):
    if step.total_num_scheduled_tokens:
        recorder._seal(recorder._in_flight.popleft())
    return recorder._update_from_output(step, output)


@pytest.mark.parametrize(
    ("method", "broken", "fault"),
    [
        ("_end_step", seal_when_its_own_step_reports, "false rows"),
        ("_withdraw", lambda recorder, *entry: recorder._pop(*entry), "false rows"),
        ("_withdraw_all", lambda recorder: recorder._clear(), "rows that outlived a reset"),
    ],
    ids=["publish late", "withdraw early", "reset"],
)
def test_a_broken_invariant_is_found(monkeypatch, method, broken, fault):
    monkeypatch.setattr(f"vllm_recover.kv.recorder.Recorder.{method}", broken)
    assert play()[fault]
