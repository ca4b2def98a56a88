"""The checksum of weights, on the CPU and on the simulated GPU."""

import random

import pytest
import torch

from harness.servers import environment
from llm_recover.pytorch.device import checksum as module
from llm_recover.pytorch.device.checksum import checksum
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.probe import Probe

MIB = 1 << 20
CPU = torch.device("cpu")


def of(*tensors):
    return checksum([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], CPU)


def noise(size, seed=0):
    return torch.frombuffer(bytearray(random.Random(seed).randbytes(size)), dtype=torch.uint8)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "_MAX_ROWS", 13)


def test_contents_and_order_matter_but_not_addresses_or_threads(background):
    first, second = noise(2 * MIB), noise(2 * MIB, seed=1)
    assert background(of, first.clone(), second.clone()).result() == of(first, second)
    assert len({of(), of(first), of(second), of(first, second), of(second, first)}) == 5


def test_any_flipped_bit_changes_it(small_chunks):
    data = noise(2 * MIB)
    row = 8 * module._COLUMNS
    edges = [0, row, 13 * row, len(data) // row * row, len(data)]
    places = {edge + step for edge in edges for step in (-1, 0)} - {-1, len(data)}
    seen = [of(data)]
    for place in places | set(random.Random(0).sample(range(len(data)), 8)):
        for bit in range(8):
            data[place] ^= 1 << bit
            seen.append(of(data))
            data[place] ^= 1 << bit
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("block", [8, 4096, 64 << 10, 2 * MIB])
def test_swapped_blocks_change_it(small_chunks, block):
    blocks = noise(4 * MIB).view(torch.int64).view(-1, block // 8)
    if block > 8:
        blocks[1] = blocks[0].flip(0)  # the hardest case: the two have equal sums
    before = of(blocks)
    blocks[[0, 1]] = blocks[[1, 0]]
    assert of(blocks) != before


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.slow
def test_the_gpu_agrees_with_the_cpu_and_needs_little_memory(tmp_path):
    gpu = SimulatedGpu(tmp_path)
    size = 130 * MIB  # more than one chunk
    probe = Probe(environment(**gpu.env))
    try:
        probe(f"""
import random, torch
from concurrent.futures import ThreadPoolExecutor
from llm_recover.pytorch.device.checksum import checksum
from tests.simulated_gpu.driver_calls import *

device = torch.device("cuda:1")
cu.cuInit(0), bind_context(1)

def place(size, seed):
    address = reserve(size)
    map_at(address, create(size, device=1), size)
    set_access(address, READ_WRITE, size, device=1)
    write(address, random.Random(seed).randbytes(GRANULE) * (size // GRANULE))
    set_access(address, READ, size, device=1)
    return address, size

large, small = place({size}, 0), place(GRANULE, 1)
in_thread = lambda *ranges: ThreadPoolExecutor().submit(checksum, ranges, device).result()
""")
        before = gpu.used_bytes(1)
        expected = of(noise(2 * MIB).repeat(size // (2 * MIB)), noise(2 * MIB, seed=1))
        assert probe("in_thread(large, small)") == expected
        assert probe("len({in_thread(small) for _ in range(3)})") == 1
        assert (gpu.peak_bytes(0), gpu.peak_bytes(1) - before) == (0, 2 * MIB)

        # An unmap is refused while work is unawaited: ours is not, and the engine's still is.
        assert probe("unmap(*large)") == 0
        probe("engine = torch.ones(8, device=device); checksum([small], device)")
        assert probe("unmap(*small)") == 800
    finally:
        probe.kill()
