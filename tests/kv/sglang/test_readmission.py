"""A full batch comes back whole in SGLang's real scheduler."""

import pytest

from harness.engines import cpu_environment
from harness.servers import ROOT, run

pytestmark = pytest.mark.engine


def test_all_resumed_requests_run_at_once_and_new_ones_are_admitted_as_by_stock(tmp_path):
    python = ROOT / ".venv-sglang" / "bin" / "python"
    command = python, "-m", "tests.kv.sglang.readmission", tmp_path
    result = run(*command, env=cpu_environment(), cwd=ROOT)
    expected = ["resumed, of a fixed length: 8", "resumed: 8", "new: 3"]
    assert result.stdout.splitlines()[-3:] == expected, result.stderr
