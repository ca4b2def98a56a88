"""The simulated GPU's collectives, through torch's NCCL process group."""

from concurrent.futures import ThreadPoolExecutor, wait
from textwrap import dedent

import pytest

from harness.servers import environment, wait_until
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.probe import Probe, ProbeError

pytestmark = pytest.mark.slow

NOT_SUPPORTED = 801
INVALID_VALUE = 1
ILLEGAL_STATE = 401

JOIN = """
import os, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", init_method=os.environ["STORE"], rank=rank, world_size=2)

def own(dtype=torch.float32):
    return torch.tensor([1 + rank, 10 - 3 * rank], dtype=dtype).cuda()
"""


class Ranks:
    def __init__(self, directory, **variables):
        self.gpu = SimulatedGpu(directory / "gpu")
        env = environment(**self.gpu.env, STORE=f"file://{directory}/store", **variables)
        self.probes = [Probe(env | {"RANK": str(rank)}) for rank in range(2)]
        self.threads = ThreadPoolExecutor(2)

    def __call__(self, code):
        return list(self.threads.map(lambda probe: probe(code), self.probes))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    try:
        ranks(JOIN)
        yield ranks
    finally:
        for probe in ranks.probes:
            probe.kill()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int64", "uint8"])
def test_all_reduce(ranks, dtype):
    reduce = f"x = own(torch.{dtype}); dist.all_reduce(x, dist.ReduceOp.{{}}); x.tolist()"
    assert ranks(reduce.format("SUM")) == [[3, 17]] * 2
    assert ranks(reduce.format("MIN")) == [[1, 7]] * 2


def test_the_other_collectives(ranks):
    assert ranks("x = own(); dist.broadcast(x, 1); x.tolist()") == [[2, 7]] * 2
    assert ranks("x = own(); dist.reduce(x, 1); x.tolist()") == [[1, 10], [3, 17]]
    gather = "x = torch.empty(4).cuda(); dist.all_gather_into_tensor(x, own()); x.tolist()"
    assert ranks(gather) == [[1, 10, 2, 7]] * 2
    scatter = "x = torch.empty(1).cuda(); dist.reduce_scatter_tensor(x, own()); x.tolist()"
    assert ranks(scatter) == [[3], [17]]


def test_a_tensor_larger_than_one_round(ranks):
    ranks("x = torch.arange(1_500_000); total = (x * rank + 1).cuda(); dist.all_reduce(total)")
    assert ranks("torch.equal(total.cpu(), x + 2)") == [True] * 2


def test_a_captured_collective_runs_at_each_replay(ranks):
    ranks(
        dedent("""
        x, graph = own(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
        """)
    )
    assert ranks("x.tolist()") == [[1, 10], [2, 7]]
    assert ranks("graph.replay(); graph.replay(); x.tolist()") == [[6, 34]] * 2


def test_every_rank_samples_one_token_from_the_weights_of_all(ranks):
    ranks(
        dedent("""
        from tests.simulated_gpu.sampler import sample
        x, weight = own(), torch.full((2, 2), 1.0 + rank, device="cuda")
        forward = lambda: dist.all_reduce(torch.nn.functional.linear(x[None], weight))
        """)
    )
    (token,) = set(ranks("sample(forward)"))
    ranks.probes[1]("weight[1, 1] = 5")
    (changed,) = set(ranks("sample(forward)"))
    assert changed != token


def test_ranks_that_make_different_calls_fail(ranks):
    ranks("group = dist.new_group(); dist.all_reduce(own(), group=group)")
    calls = [
        ranks.threads.submit(probe, "dist.all_reduce(own()[rank:], group=group)")
        for probe in ranks.probes
    ]
    assert all("NCCL error" in str(call.exception()) for call in calls)


def test_a_communicator_keeps_a_rank_from_being_checkpointed(ranks):
    ranks("dist.all_reduce(own()); from tests.simulated_gpu.driver_calls import step")
    steps = f"[step(name, {ranks.probes[1].pid}) for name in ('Lock', 'Checkpoint', 'Unlock')]"
    assert ranks.probes[0](steps) == [0, NOT_SUPPORTED, 0]


def test_memory_that_is_shared_in_the_older_way_is_checkpointed_only_within_a_job(tmp_path):
    (job := tmp_path / "job").write_text("job:")
    ranks = Ranks(tmp_path, NCCL_CUMEM_ENABLE=0, CUDA_CHECKPOINT_JOB_FILE=job)
    caller, target = ranks.probes

    def steps(*names):
        return caller(f"[step(name, {target.pid}) for name in {names}]")

    try:
        ranks(JOIN)
        ranks("dist.all_reduce(own()); from tests.simulated_gpu.driver_calls import step")
        assert steps("Lock", "Checkpoint") == [0, NOT_SUPPORTED]
        ranks.gpu.with_jobs()
        caller("del os.environ['CUDA_CHECKPOINT_JOB_FILE']")
        assert steps("Checkpoint") == [INVALID_VALUE]
        caller(f"os.environ['CUDA_CHECKPOINT_JOB_FILE'] = {str(job)!r}")
        assert steps("Checkpoint", "Restore", "Checkpoint") == [0, 0, 0]
        job.write_text("job:")  # as it was before the checkpoint
        assert steps("Restore") == [ILLEGAL_STATE]
    finally:
        for probe in ranks.probes:
            probe.kill()


def test_a_rank_whose_peer_died_hangs_and_keeps_its_memory(ranks):
    """It comes last, because it ends the ranks."""
    survivor, peer = ranks.probes
    ranks("dist.all_reduce(own())")
    earlier = ranks.gpu.calls(survivor.pid)["ncclAllReduce"]
    peer.kill()
    call = ranks.threads.submit(survivor, "dist.all_reduce(own())")
    wait_until(lambda: ranks.gpu.calls(survivor.pid)["ncclAllReduce"] > earlier)
    assert not wait([call], 0.5).done
    assert ranks.gpu.used_bytes(0) > 0
    assert ranks.gpu.used_bytes(1) == 0
    survivor.kill()
    assert isinstance(call.exception(), ProbeError)
