"""What the engines' parent assumes of the driver."""

import sys

import pytest

from harness.servers import run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_name")]

PROGRAM = """
import os, sys
from llm_recover.engine.forking.imports import import_harmless
sys.path.append(sys.argv[1])
import_harmless(["torch", "eager"])
print(sorted({"torch", "eager"} & set(sys.modules)), flush=True)
if os.fork() == 0:
    import torch
    print(int(torch.ones(3, device="cuda").cpu().sum()), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_module_that_starts_the_driver_is_found_and_a_child_can_use_the_gpu(tmp_path):
    (tmp_path / "eager.py").write_text("import torch\ntorch.cuda.init()")
    result = run(sys.executable, "-c", PROGRAM, tmp_path)
    assert result.stdout.splitlines() == [
        "each process will import eager by itself: it starts the CUDA driver",
        "['torch']",
        "3",
    ], result.stderr
