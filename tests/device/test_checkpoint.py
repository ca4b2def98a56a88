"""What a snapshot asks of the driver, without CRIU."""

import asyncio

import pytest

from harness.servers import environment
from llm_recover.errors import UsageError
from llm_recover.snapshot.process import cuda
from tests.simulated_gpu.probe import Probe

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_name")]

PREPARE = """
from pathlib import Path
import torch
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import Want
from llm_recover.pytorch import SharedWeights
from llm_recover.pytorch.device.checksum import checksum
from tests.device.models import Awkward

weights = SharedWeights(socket, {}, "cuda")
with weights.loading():
    model = Awkward("cuda")
weights.publish(model)
region, output, graph = weights._region, torch.empty_like(model.large), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output.copy_(model.large)

def observe():
    output.zero_()
    graph.replay()
    torch.cuda.synchronize()
    ranges = [(slab.address, slab.size) for slab in region.slabs.values()]
    return checksum(ranges, output.device), output[:64].tolist(), model.workspace.tolist()
"""


def test_graphs_private_memory_and_kept_addresses_survive_a_checkpoint(gms):
    try:
        cuda.require_checkpoint_support(asyncio.run(cuda.describe_gpus()))
    except UsageError as error:
        pytest.skip(str(error))
    python = Probe(environment())
    try:
        python(f"socket = {str(gms.socket)!r}{PREPARE}")
        before = python("observe()")
        assert any(before[1])
        python("region.detach()")
        assert asyncio.run(cuda.checkpoint([python.pid], 120)) == [python.pid]
        asyncio.run(cuda.restore([python.pid], {}, 120))
        python("region.attach(Lease(Path(socket), weights.key, Want.READ, 0))")
        assert python("observe()") == before
    finally:
        python.kill()
