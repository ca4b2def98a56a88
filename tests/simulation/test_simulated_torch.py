"""What CUDA torch can do on the simulated GPU."""

from textwrap import dedent

import pytest

from harness.servers import environment
from llm_recover.system.units import MIB
from tests.simulated_gpu import Mapping, SimulatedGpu
from tests.simulated_gpu.probe import Probe, ProbeError

GRANULE = 2 * MIB
NOT_PERMITTED = 800

# The callbacks and the pool must outlive every tensor, so they are globals.
POOL_OVER_VMM = """
import ctypes
from ctypes import c_int, c_size_t, c_void_p

@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def allocate(size, device, stream):
    return mapped(create(size), size)

@ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
def free(address, size, device, stream):
    pass

callbacks = [ctypes.cast(callback, c_void_p).value for callback in (allocate, free)]
allocator = torch._C._cuda_customAllocator(*callbacks)
pool = torch.cuda.MemPool(allocator)
"""


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return SimulatedGpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture(scope="module")
def parent(gpu):
    """Importing torch is slow, so each test forks from one process that has not touched CUDA."""
    probe = Probe(environment(**gpu.env))
    try:
        probe("from tests.simulated_gpu.driver_calls import *; import os, torch")
        yield probe
    finally:
        probe.kill()


@pytest.fixture
def probe(parent):
    # The child answers until it exits; the parent then answers the request that ended it.
    parent("if child := os.fork(): os.waitpid(child, 0)")
    yield parent
    parent("os._exit(0)")


def test_copies_fills_and_integer_casts(probe):
    probe("x = torch.arange(6).reshape(2, 3).cuda(); x[:, 1] = -7")
    assert probe("x.clone().int().tolist()") == [[0, -7, 2], [3, -7, 5]]
    assert probe("x.t().contiguous().tolist()") == [[0, 3], [-7, -7], [2, 5]]
    assert probe("torch.full([2], 2.5, dtype=torch.half, device='cuda').tolist()") == [2.5] * 2


def test_int64_sums_wrap(probe):
    probe("x = (torch.arange(24) << 60).reshape(2, 3, 4) + 1")
    for total in ["sum()", "sum(0)", "sum(2)", "sum((0, 2))", "transpose(0, 2)[1:].sum(1)"]:
        assert probe(f"x.cuda().{total}.tolist()") == probe(f"x.{total}.tolist()")


def test_expandable_segments_on_reordered_devices(gpu, probe):
    probe("os.environ.update(CUDA_VISIBLE_DEVICES='1,0')")
    probe("torch._C._accelerator_setAllocatorSettings('expandable_segments:True')")
    assert probe("f'GPU-{torch.cuda.get_device_properties(0).uuid}'") == gpu.uuids[1]
    assert probe("torch.ones(2, device='cuda:0').to('cuda:1').tolist()") == [1, 1]
    assert gpu.mappings(probe("os.getpid()"))
    probe("torch.cuda.empty_cache()")
    assert not gpu.mappings(probe("os.getpid()"))


def test_out_of_memory(gpu, probe):
    probe("gibibyte = lambda: torch.empty(1 << 30, dtype=torch.uint8, device='cuda').numel()")
    with gpu.hold(gpu.memory_bytes - 512 * MIB), pytest.raises(ProbeError, match="OutOfMemory"):
        probe("gibibyte()")
    gpu.fail("cudaMalloc", times=9)
    with pytest.raises(ProbeError, match="OutOfMemoryError"):
        probe("gibibyte()")
    gpu.clear_faults()
    assert probe("gibibyte()") == 1 << 30


def test_a_pool_over_vmm_can_be_made_read_only(gpu, probe):
    probe(POOL_OVER_VMM)
    address = probe(
        "with torch.cuda.use_mem_pool(pool): x = torch.ones(2, device='cuda')\nx.data_ptr()"
    )
    assert gpu.mappings(probe("os.getpid()")) == [Mapping(address, GRANULE, "read-write")]
    assert probe("unmap(x.data_ptr())") == NOT_PERMITTED
    assert probe("set_access(x.data_ptr(), READ), x.tolist()") == (0, [1, 1])
    with pytest.raises(ProbeError, match="illegal memory access"):
        probe("x.zero_(); torch.cuda.synchronize()")


def test_graphs_replay_their_work_at_the_captured_addresses(probe):
    probe(POOL_OVER_VMM)
    probe(
        dedent("""
        with torch.cuda.use_mem_pool(pool):
            weight = torch.ones(8, 8, device="cuda")
        x, y = torch.zeros(1, 8, device="cuda"), torch.zeros(1, 8, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y.copy_(x.fill_(3))
            torch.nn.functional.linear(y, weight)
        """)
    )
    assert probe("y.tolist()") == [[0] * 8]
    assert probe("graph.replay(); y.tolist()") == [[3] * 8]

    probe("address = weight.data_ptr()")
    assert probe("unmap(address), map_at(address, create())") == (0, 0)
    probe("set_access(address, READ); graph.replay(); torch.cuda.synchronize()")
    assert probe("unmap(address)") == 0
    with pytest.raises(ProbeError, match="illegal memory access"):
        probe("graph.replay(); torch.cuda.synchronize()")


def test_the_sampled_token_depends_on_the_steps_weights_alone(probe):
    probe("from tests.simulated_gpu.sampler import sample")
    probe(
        dedent("""
        x, weight = torch.ones(1, 8, device="cuda"), torch.ones(8, 8, device="cuda")
        forward = lambda weight=weight: torch.nn.functional.linear(x, weight)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            forward()
        """)
    )
    token = probe("sample(forward)")
    assert probe("forward(x); sample(graph.replay)") == token
    assert probe("sample(lambda: forward(weight.clone()))") == token
    assert probe("weight[7, 7].fill_(2); sample(graph.replay)") != token


class TestComputing:
    @pytest.fixture
    def probe(self, probe):
        probe("from tests.simulated_gpu.computing import aten; aten.install()")
        return probe

    def test_operators_give_the_cpus_results(self, probe):
        probe("on_cpu = torch.arange(12.0).reshape(3, 4)")
        for expression in [
            "(1 - x * 2.5).half().t().contiguous()",
            "x.long().cumsum(0) / 2",
            "2**x",
            "x[x > 4]",
            "torch.cat([x, -x]).topk(2).indices",
            "x.clone().index_put_([x[:, 0].long() // 8], x, accumulate=True)",
            "torch.add(x, x, out=x.new_empty(0))",
            "torch.nn.functional.linear(x, x).log_softmax(-1)",
        ]:
            results = f"[({expression}).tolist() for x in (on_cpu, on_cpu.cuda())]"
            expected, found = probe(results)
            assert found == expected, expression

    def test_a_graph_computes_from_what_is_at_its_addresses(self, probe):
        probe(POOL_OVER_VMM)
        probe(
            dedent("""
            with torch.cuda.use_mem_pool(pool):
                weight = torch.ones(2, 2, device="cuda")
            x, graph = torch.ones(1, 2, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = torch.nn.functional.linear(x.add_(1), weight)
            """)
        )
        assert probe("graph.replay(); y.tolist()") == [[4, 4]]
        assert probe("weight[0].neg_(); graph.replay(); y.tolist()") == [[-6, 6]]
        assert probe("set_access(weight.data_ptr(), READ)") == 0
        with pytest.raises(ProbeError, match="illegal memory access"):
            probe("weight.neg_()")

    def test_a_tensor_may_span_mappings_and_the_gaps_between_them(self, probe):
        probe(
            dedent("""
            torch.cuda.synchronize()
            base = reserve(3 * GRANULE)
            for address in (base, base + 2 * GRANULE):
                map_at(address, create()), set_access(address, READ_WRITE)
            device = torch.device("cuda", 0)
            storage = torch._C._construct_storage_from_data_pointer(base, device, 3 * GRANULE)
            rows = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).view(3, -1)
            rows[::2, 0] = torch.tensor([1, 2], device=device) * 3
            """)
        )
        assert probe("read(base, 1), read(base + 2 * GRANULE, 1)") == (b"\3", b"\6")
