"""Every KV pool that SGLang has for an NVIDIA GPU can be parked, on the simulated GPU."""

import ast
import json
import re

import pytest

from harness.engines import gpu_environment
from harness.servers import ROOT, run
from llm_recover.system.units import GIB, MIB
from tests.simulated_gpu import SimulatedGpu

pytestmark = [pytest.mark.engine, pytest.mark.long]

NEVER_BUILT = {
    "BaseSWAKVPool",  # abstract
    "PageMajorMHATokenToKVPool",  # its constructor raises
    "RoutedKVCache",  # a view of --enable-unified-memory's arena, which is refused
}


def subclasses_of_kv_cache():
    """From the source, so that a module that nothing has imported counts too."""
    bases = {}
    for path in next(ROOT.glob(".venv-sglang/lib/*/site-packages/sglang/srt")).rglob("*.py"):
        source = path.read_text()
        if "hardware_backend" not in path.parts and re.search(r"class \w+\([^)]*(KV|Pool)", source):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.ClassDef):
                    bases[node.name] = {ast.unparse(base).split(".")[-1] for base in node.bases}
    found = {"KVCache"}
    while new := {name for name in bases if bases[name] & found} - found:
        found |= new
    return found - {"KVCache"}


def test_each_pool_parks_and_comes_back_with_a_stock_pools_bytes(tmp_path, subtests):
    env = gpu_environment("sglang", SimulatedGpu(tmp_path / "gpu", 80 * GIB))
    python = ROOT / ".venv-sglang" / "bin" / "python"
    result = run(python, "-m", "tests.engines.cuda.sglang_pools", env=env, timeout=800, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    pools = json.loads(result.stdout.splitlines()[-1])
    assert set(pools) == subclasses_of_kv_cache() - NEVER_BUILT

    for name, found in pools.items():
        with subtests.test(name):
            assert "error" not in found, found["error"]
            stock = found["stock"]
            near = {"abs": stock / 16 + 16 * MIB}
            assert found["parked"] == pytest.approx(0, **near)
            assert found["warm_up"] == pytest.approx(0, **near)
            assert found["half"] == pytest.approx(stock / 2, **near)
            assert found["full"] == pytest.approx(stock, **near)
            assert set(found["equal"]) == {True}
    assert pools["DeepSeekV4TokenToKVPool"]["not_zero"]  # it writes minus infinity
