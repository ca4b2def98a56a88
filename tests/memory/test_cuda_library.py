"""The CUDA path of the memory layer and the library, on the simulated GPU."""

import re
import sys

import pytest

from harness.servers import ROOT, GmsServer, environment, run, wait_until
from tests.device.models import MIB
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.probe import Probe, ProbeError

pytestmark = pytest.mark.slow


def test_the_gpu_suite_passes(tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu")
    suite = ["-m", "gpu and not kernels and not engine", "tests/device"]
    env = environment(**gpu.env, REQUIRE_GPU=1)
    result = run(sys.executable, "-m", "pytest", *suite, env=env, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"= \d+ passed, \d+ deselected in", result.stdout), result.stdout


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return SimulatedGpu(tmp_path_factory.mktemp("gpu"), memory_bytes=1280 * MIB)


@pytest.fixture(scope="module")
def gms(gpu, tmp_path_factory):
    with GmsServer(tmp_path_factory.mktemp("gms"), env=environment(**gpu.env)) as server:
        yield server


@pytest.fixture(scope="module")
def python(gpu, gms):
    """A process whose only GPU is the one that GMS knows as its second."""
    probe = Probe(environment(**gpu.env, CUDA_VISIBLE_DEVICES=1))
    probe(f"""
from contextlib import closing
from pathlib import Path
import gc, torch
from llm_recover.gms.client import evict
from llm_recover.pytorch import SharedWeights
from tests.device.models import load_and_repack, load_wastefully
from llm_recover.memory import open_backend
from llm_recover.pytorch.device.staging import staged
from llm_recover.pytorch.device.storage import device_name
socket = Path({str(gms.socket)!r})
torch.zeros(1, device="cuda").item()

def load_privately(layers):
    return [p.nbytes for p in load_wastefully(layers, "cuda").parameters()]

def load_shared(layers):
    with closing(SharedWeights(socket, {{}}, "cuda", want="write", timeout=5)) as weights:
        with weights.loading():
            model = load_wastefully(layers, "cuda")
        weights.publish(model)
        return weights.nbytes

def repack_shared(before, after):
    with closing(SharedWeights(socket, {{}}, "cuda", want="write", timeout=5)) as weights:
        with weights.loading():
            model = load_and_repack(before, after, "cuda")
        weights.publish(model)

def repack_pinned(before, after, limit):
    device = torch.device("cuda", 0)
    with staged(open_backend(device_name(device)), device, limit) as pool, pool.active():
        load_and_repack(before, after, device)
    return pool.peak_bytes

def tidy():
    gc.collect()
    torch.cuda.empty_cache()
    evict(socket)
""")
    yield probe
    probe.kill()


def settle(gpu, python):
    wait_until(lambda: python("tidy()") or gpu.used_bytes(1) == gpu.context_bytes)
    gpu.reset_peak(1)


@pytest.mark.parametrize("layers", [2, 20], ids=["small", "three quarters of the device"])
def test_loading_never_holds_a_second_copy(gpu, python, layers):
    settle(gpu, python)
    sizes = python(f"load_privately({layers})")
    stock_peak = gpu.peak_bytes(1)
    settle(gpu, python)
    committed = python(f"load_shared({layers})")
    assert committed <= 1.05 * sum(sizes) + 32 * MIB
    assert gpu.peak_bytes(1) <= stock_peak + max(sizes) + 64 * MIB
    assert gpu.peak_bytes(0) == 0  # neither an ordinal nor a context of GMS strayed there


@pytest.mark.parametrize(("before", "after"), [(64, 72), (64, 32), (16, 18)])
def test_repacking_strands_little_more_than_a_layer(gpu, python, before, after):
    settle(gpu, python)
    python(f"len(load_and_repack({before}, {after}, 'cuda'))")
    stock_peak = gpu.peak_bytes(1)
    settle(gpu, python)
    python(f"repack_shared({before}, {after})")
    assert gpu.peak_bytes(1) <= stock_peak + (before + 32) * MIB


@pytest.mark.parametrize("after", [36, 24])
def test_a_loader_in_host_memory_pins_little_more_than_its_weights(gpu, python, after):
    settle(gpu, python)
    assert python(f"repack_pinned(32, {after}, 1 << 30)") <= 12 * max(32, after) * MIB


def test_a_loader_in_host_memory_stops_at_its_limit(gpu, python):
    settle(gpu, python)
    tight = (10 * 36 + 32) * MIB  # no idle segment fits
    assert python(f"repack_pinned(32, 36, {tight})") <= tight
    with pytest.raises(ProbeError, match=r"pinned 288 MiB of host memory, of 300 MiB at most"):
        python(f"repack_pinned(32, 36, {300 * MIB})")


@pytest.mark.parametrize(
    "function",
    [
        "cuMemCreate",
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
    ],
)
@pytest.mark.parametrize("skip", [0, 2, 6], ids=["first", "loading", "packing"])
def test_running_out_of_memory_at_any_step_is_an_error_and_leaks_nothing(
    gpu, python, function, skip
):
    settle(gpu, python)
    gpu.fail(function, skip=skip, times=1000)
    try:
        with pytest.raises(ProbeError, match="out of memory"):
            python("load_shared(2)")
    finally:
        gpu.clear_faults()
    settle(gpu, python)


def test_an_error_inside_the_allocator_callback_reaches_the_caller(gpu, python):
    settle(gpu, python)
    gpu.fail("cuMemMap", error=800, times=1000)
    try:
        with pytest.raises(ProbeError, match="cuMemMap failed: CUDA_ERROR_NOT_PERMITTED"):
            python("load_shared(1)")
    finally:
        gpu.clear_faults()
