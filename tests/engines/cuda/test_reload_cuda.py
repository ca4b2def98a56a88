"""Both CUDA workers are reloaded on a simulated H100, with graphs and default sizes."""

import re

import pytest
import safetensors.torch

from harness.checkpoints import write_llama
from harness.engines import ENGINES, SGLANG, Protected, gpu_environment
from harness.servers import wait_until
from tests.engines.answers import answers, assert_same_answers, assert_transformers_agrees
from tests.engines.cuda.test_parallel_cuda import FLAGS
from tests.simulated_gpu import H100, SimulatedGpu

pytestmark = [pytest.mark.engine, pytest.mark.long]


def write_fine_tune(directory):
    """One matrix differs."""
    write_llama(directory, context=4096)
    (file,) = directory.glob("*.safetensors")
    tensors = safetensors.torch.load_file(file)
    tensors["model.layers.0.mlp.down_proj.weight"] *= 2
    safetensors.torch.save_file(tensors, file)
    return directory


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ENGINES)
def test_a_longer_context_and_then_a_fine_tune(name, tmp_path):
    kind = ENGINES[name]
    write_llama(model := tmp_path / "model", context=4096)
    fine_tune = write_fine_tune(tmp_path / "fine-tune")
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100, computes=kind is SGLANG)
    flags = *FLAGS[name], kind.context_flag, 1024
    options = {"model": model, "env": gpu_environment(name, gpu), "via": kind.supervisor}
    with Protected(kind, tmp_path, *flags, **options) as replica:
        before = answers(replica.wait_until_up())
        longer = replica.reload("--", *replica.command, kind.context_flag, 2048, timeout=900)
        assert longer.returncode == 0, longer.stderr
        assert replica.wait_for_recovery().kept_tokens
        assert_same_answers(answers(replica), before)

        command = [fine_tune if word == model else word for word in replica.command]
        tuned = replica.reload("--", *command, timeout=900)
        assert tuned.returncode == 0, tuned.stderr
        shared_mib = float(re.search(r"Sharing (\S+) MiB of equal", replica.log)[1])
        assert shared_mib > 12  # the embedding, at least
        after = answers(replica)
        assert after != before
        if kind is SGLANG:  # vLLM's tokens are hashes
            assert_transformers_agrees(fine_tune, after)
        replica.wait_for("parked")
        replica.kill_primary()
        assert_same_answers(answers(replica), after)
    wait_until(lambda: gpu.used_bytes() == 0)
    assert "simulated GPU:" not in replica.log
