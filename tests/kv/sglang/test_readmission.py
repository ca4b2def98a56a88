"""A full batch comes back whole in SGLang's real scheduler."""

import pytest

from tests.kv.sglang.programs import run_program

pytestmark = pytest.mark.engine


def test_all_resumed_requests_run_at_once_and_new_ones_are_admitted_as_by_stock(tmp_path):
    result = run_program("readmission", tmp_path)
    expected = ["resumed, of a fixed length: 8", "resumed: 8", "new: 3"]
    assert result.stdout.splitlines()[-3:] == expected, result.stderr
