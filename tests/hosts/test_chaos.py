"""`make bench BENCH=chaos BENCH_ARGS=--hosts` has 500 faults too, and prints its counts."""

import pytest

from harness.chaos import unleash_on_hosts


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "faults", [pytest.param(12, marks=pytest.mark.slow), pytest.param(500, marks=pytest.mark.long)]
)
def test_four_hosts_always_come_back_and_no_answer_is_wrong(namespaces, tmp_path, faults):
    report, problems = unleash_on_hosts(tmp_path, faults, seed=faults)
    assert problems + report.problems() == []
    assert report.requests.total() > faults
    assert report.recoveries
