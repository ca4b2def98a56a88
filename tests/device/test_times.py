"""Reports the times that a recovery on this GPU is made of. No time is asserted."""

import sys
import time
from contextlib import closing

import pytest
import torch

from harness.servers import Server, environment, wait_until
from llm_recover.pytorch import ParkableBuffer, SharedWeights
from tests.device import models
from tests.device.models import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_name")]


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@pytest.fixture
def timed(record_property):
    def measure(what, action):
        began = time.perf_counter()
        result = action()
        milliseconds = (time.perf_counter() - began) * 1000
        record_property("figure", f"{torch.cuda.get_device_name()}: {what}: {milliseconds:.1f} ms")
        return result

    return measure


def test_attach(gms, timed):
    with closing(SharedWeights(gms.socket, {}, "cuda")) as writer:
        with writer.loading():
            model = models.load_wastefully(min(free_bytes() // (512 * MIB), 100), "cuda")
        writer.publish(model)
        reader = timed(
            f"attaching {writer.nbytes // MIB} MiB", lambda: SharedWeights(gms.socket, {}, "cuda")
        )
        with closing(reader):
            assert torch.equal(reader.tensors()["w0_0"][1][:64].cpu(), models.random_bytes(64, 0))


@pytest.mark.parametrize("share", [0.01, 0.1, 0.8])
def test_backing_a_kv_cache(timed, share):
    size = int(free_bytes() * share)
    with closing(ParkableBuffer(size, "cuda")) as cache:
        timed(f"backing {size // MIB} MiB of KV cache", cache.back)
        assert cache.backed_bytes >= size
        assert not cache.tensor[-MIB:].cpu().any()


def test_reclaim_after_sigkill(timed, tmp_path):
    size = int(free_bytes() * 0.7)
    command = [sys.executable, "-m", models.__name__, "hold_cache", size]
    with Server(command, tmp_path, environment()) as holder:
        holder.wait_until(lambda: "holding" in holder.log, timeout=120)
        with closing(ParkableBuffer(size, "cuda")) as cache:
            assert free_bytes() < size
            holder.process.kill()
            timed(f"SIGKILL to {size // MIB} MiB backed again", lambda: cache.back(timeout=60))
            assert cache.backed_bytes >= size
    wait_until(lambda: free_bytes() > size)
