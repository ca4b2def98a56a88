"""The supervisor's fence, against the kernels of a killed process."""

import json
import sys

import pytest

from harness.servers import ROOT, environment, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_name")]


@pytest.mark.parametrize("kind", ["queued", pytest.param("running", marks=pytest.mark.kernels)])
def test_no_write_lands_after_it_has_passed(kind, record_property):
    env = environment()
    env["PYTHONPATH"] += f":{ROOT / 'tools'}"
    done = run(sys.executable, "-m", "gpu_kit.programs.late_writes", kind, env=env)
    assert done.stdout, done.stderr
    record_property("figure", f"{kind} kernels of a killed process: {done.stdout.strip()}")
    result = json.loads(done.stdout)
    assert not result["wrote_after_fence"]
    assert result["fence_had_evidence"], "NVML shows no fall in memory, so no KV cache is kept"
