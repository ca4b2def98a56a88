"""Our reading of a command beside that of each engine's real parser."""

import json

import pytest

from harness.engines import cpu_environment
from harness.servers import ROOT, run

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_what_the_engine_accepts_means_the_same_to_us_or_is_refused(engine, tmp_path):
    python = ROOT / f".venv-{engine}" / "bin" / "python"
    module = "tests.engines.commands.read_both_ways"
    result = run(python, "-m", module, engine, tmp_path, env=cpu_environment())
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert outcomes["different"] == []
    usual = {"--por 1", "--recover-hang 1", "recover-snapshot-dir: false", "recover-shadows: "}
    assert usual <= set(outcomes["same"])
