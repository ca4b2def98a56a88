"""The checksums of KV blocks, on the CPU and on the simulated GPU."""

import random

import pytest
import torch

from harness.servers import environment
from llm_recover.engine.kv import checksums
from llm_recover.engine.kv.checksums import block_checksums
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.probe import Probe

BLOCKS = 6
WIDTHS = [64, 21]  # in bytes: whole words, and not


def layers_of(width):
    noise = bytearray(random.Random(0).randbytes(2 * BLOCKS * width))
    return list(torch.frombuffer(noise, dtype=torch.uint8).view(2, BLOCKS, width))


def of(layers, blocks=range(BLOCKS)):
    return block_checksums(layers, torch.tensor(blocks, dtype=torch.long)).tolist()


@pytest.mark.parametrize("width", WIDTHS)
def test_any_flipped_bit_changes_its_blocks_checksum_and_no_other(width):
    layers = layers_of(width)
    before = of(layers)
    for layer in layers:
        for place in range(width):
            for bit in range(8):
                layer[2, place] ^= 1 << bit
                after = of(layers)
                layer[2, place] ^= 1 << bit
                assert [block for block in range(BLOCKS) if after[block] != before[block]] == [2]


def test_the_order_of_words_and_of_layers_matters():
    layers = layers_of(64)
    before = of(layers)
    assert not set(of(layers[::-1])) & set(before)
    words = layers[0].view(torch.int64)
    words[:, [1, 5]] = words[:, [5, 1]]
    assert not set(of(layers)) & set(before)


@pytest.mark.parametrize("width", WIDTHS)
def test_it_does_not_depend_on_the_other_blocks_of_a_call(width, monkeypatch):
    layers = layers_of(width)
    together = of(layers)
    assert of(layers, [4, 0, 4]) == [together[4], together[0], together[4]]
    assert of(layers, []) == []
    monkeypatch.setattr(checksums, "SCRATCH_BYTES", 200)
    assert of(layers) == together


def test_the_bytes_between_two_rows_do_not_count():
    layers = layers_of(64)
    halves = [layer[:, 32:] for layer in layers]
    assert of(halves) == of([half.contiguous() for half in halves])


def test_one_view_may_hold_a_piece_of_each_layer():
    by_block = torch.stack(layers_of(64)).movedim(1, 0)
    assert of([by_block]) == of([by_block.flatten(1)])


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.slow
@pytest.mark.parametrize("computes", [False, True])
def test_on_a_gpu_it_runs_without_waiting(tmp_path, computes):
    gpu = SimulatedGpu(tmp_path, computes=computes)
    probe = Probe(environment(**gpu.env))
    try:
        probe(f"""
import torch
from tests.kv.test_checksums import block_checksums, layers_of
pools = [[layer.cuda() for layer in layers_of(width)] for width in {WIDTHS}]
blocks = torch.arange({BLOCKS}).cuda()
warm_up = [block_checksums(layers, blocks) for layers in pools]
torch.cuda.set_sync_debug_mode("error")
sums = [block_checksums(layers, blocks) for layers in pools]
torch.cuda.set_sync_debug_mode("default")
""")
        found = probe("[each.tolist() for each in sums]")
    finally:
        probe.kill()
    assert [len(each) for each in found] == [BLOCKS] * len(WIDTHS)
    if computes:
        assert found == [of(layers_of(width)) for width in WIDTHS]
