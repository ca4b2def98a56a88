"""Seeded kills of SGLang's real scheduler over a full pool. `kills` says how."""

import json

import pytest

from harness.checkpoints import write_llama
from tests.kv.sglang.programs import run_program

pytestmark = pytest.mark.engine

# 2,000 in all, in parts that each fit a test's time.
MANY_LIVES = [
    {"overlap": 500},
    {"paged": 200, "bigram": 150, "no-radix": 150},
    {"window": 200, "paged-window": 150, "mla": 50, "fp8": 50},
    {"hybrid": 250, "hybrid-lazy": 100, "hybrid-one-slot": 100, "hybrid-untracked": 100},
]
FLAWS = [
    ("overlap", "seals early"),
    ("overlap", "never withdraws"),
    ("overlap", "ignores a flush"),
    ("overlap", "leaves dropped rows sealed"),
    ("overlap", "does not verify"),
    ("window", "does not zero"),
    ("hybrid-one-slot", "overwrites a checkpoint"),
]
UNTIL_IT_SHOWS = 2000  # a series ends at its first error


def kill(directory, cases):
    """The counts of each case, which is a setup, a flaw and a number of lives."""
    arguments = [":".join(map(str, case)) for case in cases]
    result = run_program("kills", directory, *arguments, timeout=1700)
    print(result.stderr[-8000:])
    found = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert (result.returncode, len(found)) == (0, len(cases))
    return found


def assert_right_and_cached(counts):
    assert (counts["wrong"], counts["crashes"]) == (0, 0), counts
    assert counts["cached"] > counts["resumed"] / 4, counts  # an empty cache is always right
    assert counts["unfinished adoptions"], counts
    if counts["setup"] == "no-radix":
        assert not counts["shared"], counts


def test_a_few_dozen_kills_change_no_log_probability(tmp_path):
    for counts in kill(tmp_path, [("overlap", "none", 32), ("paged-window", "none", 24)]):
        assert_right_and_cached(counts)


def test_a_page_whose_predecessor_was_filled_anew_is_not_kept():
    """The kills never meet this, since a request's pages are freed from its end."""
    result = run_program("stale_link")
    assert result.stdout.splitlines()[-1:] == ["[[1, 2, 3], [1, 2]]"], result.stderr


@pytest.mark.long
def test_nothing_is_kept_under_either_kind_of_context_parallelism(tmp_path):
    """Neither runs on a CPU, or with the kernels that the simulated GPU computes."""
    write_llama(tmp_path)
    result = run_program("divided_context", tmp_path)
    reason = "its ranks divide the context between them"
    assert result.stdout.splitlines()[-1:] == [json.dumps([None, reason, reason])], result.stderr


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lives", MANY_LIVES, ids="+".join)
def test_hundreds_of_kills_change_no_log_probability(lives, tmp_path, record_property):
    for counts in kill(tmp_path, [(setup, "none", count) for setup, count in lives.items()]):
        record_property("figure", f"SGLang's kills: {counts}")
        assert_right_and_cached(counts)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_kills_show_each_broken_invariant(tmp_path, record_property):
    for counts in kill(tmp_path, [(*flaw, UNTIL_IT_SHOWS) for flaw in FLAWS]):
        record_property("figure", f"SGLang's kills: {counts}")
        assert counts["wrong"] or counts["crashes"], counts
