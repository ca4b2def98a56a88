"""KV pages from GMS, lent as the supervisor does: to a process that is killed, then to this one."""

from contextlib import ExitStack, closing

import pytest
import torch

from harness.servers import environment
from llm_recover.engine.kv.checksums import block_checksums
from llm_recover.pytorch import ParkableBuffer
from llm_recover.pytorch.device.storage import device_name, resolve_device
from llm_recover.supervisor.state.kv_hold import KvHold
from tests.device.models import MIB, random_bytes
from tests.simulated_gpu.probe import Probe

pytestmark = pytest.mark.slow

SPANS = [range(2 * MIB), range(4 * MIB, 8 * MIB)]
BLOCKS = 64


def borrow(buffer, descriptors):
    buffer.park()
    buffer._region.put(SPANS, iter(descriptors))
    return [buffer.tensor[span.start : span.stop] for span in SPANS]


def contents():
    return [random_bytes(len(span), seed) for seed, span in enumerate(SPANS)]


def checksums(layers):
    blocks = torch.arange(BLOCKS).to(layers[0].device)
    return block_checksums([layer.view(BLOCKS, -1) for layer in layers], blocks).tolist()


@pytest.fixture
def left_behind(gms, device):
    """The pages' descriptors, and the address and the checksums that their dead writer had."""
    name = device_name(resolve_device(device))
    with closing(KvHold([gms.socket], name, list(map(len, SPANS)), "a test")) as hold:
        writer = Probe(environment(), hold.descriptors)
        try:
            address, sums = writer(f"""
from tests.device.test_kept_kv import *
buffer = ParkableBuffer(SPANS[-1].stop, {device!r})
layers = borrow(buffer, {hold.descriptors})
for layer, data in zip(layers, contents()):
    layer.copy_(data)
buffer.tensor.data_ptr(), checksums(layers)
""")
        finally:
            writer.kill()
        yield hold.descriptors, address, sums


@pytest.fixture
def buffer(device, left_behind):
    """At another address than the writer's."""
    _, taken, _ = left_behind
    with ExitStack() as stack:
        both = [stack.enter_context(closing(ParkableBuffer(SPANS[-1].stop, device))) for _ in "ab"]
        yield next(each for each in both if each.tensor.data_ptr() != taken)


def test_they_keep_their_bytes_for_a_graph_that_was_captured_over_others(left_behind, buffer):
    descriptors, _, _ = left_behind
    buffer.back()
    source = buffer.tensor[SPANS[1].start :]
    output = torch.empty_like(source)
    if source.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output.copy_(source)
    layers = borrow(buffer, descriptors)
    assert all(map(torch.equal, [layer.cpu() for layer in layers], contents()))
    if source.is_cuda:
        graph.replay()
        assert torch.equal(output.cpu(), contents()[1])


@pytest.mark.kernels
def test_their_checksums_agree_between_processes_and_with_the_cpu(left_behind, buffer):
    descriptors, _, before = left_behind
    layers = borrow(buffer, descriptors)
    assert checksums(layers) == before == checksums(contents())
    layers[1][-1:].bitwise_not_()
    *same, changed = checksums(layers)
    assert same == before[:-1]
    assert changed != before[-1]
