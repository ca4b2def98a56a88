"""The ways to spread a real engine over two hosts, and a replica that is spread so."""

import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness.engines import SGLANG, VLLM, Protected
from harness.layouts import Layout
from harness.network import Network
from llm_recover.supervisor.hosts import trust

PORT = 29501


@dataclass(frozen=True)
class Spread(Layout):
    """`{rank}` and `{leader}` stand in its flags."""

    follower_flags: str = ""
    every_api: bool = False

    def flags_on(self, rank, leader):
        flags = *self.all_flags, *(self.follower_flags.split() if rank else ())
        return [
            str(flag).replace("{rank}", str(rank)).replace("{leader}", leader) for flag in flags
        ]


_VLLM_NODES = f"--nnodes 2 --node-rank {{rank}} --master-addr {{leader}} --master-port {PORT}"
_VLLM_RANKS = f"--data-parallel-address {{leader}} --data-parallel-rpc-port {PORT}"
_SGLANG_NODES = f"--nnodes 2 --node-rank {{rank}} --dist-init-addr {{leader}}:{PORT}"
_HEADLESS = "--headless"

SPREADS = [
    Spread(VLLM, "tensor", f"-tp 2 {_VLLM_NODES}", follower_flags=_HEADLESS),
    Spread(VLLM, "pipeline", f"-pp 2 {_VLLM_NODES}", follower_flags=_HEADLESS),
    Spread(
        VLLM,
        "internal-dp",
        f"-dp 2 -dpl 1 {_VLLM_RANKS}",
        caches=2,
        copies=2,
        follower_flags=f"{_HEADLESS} -dpr 1",
    ),
    Spread(
        VLLM,
        "api-host",
        f"-dp 2 -dpl 0 {_VLLM_RANKS}",
        caches=2,
        copies=2,
        follower_flags=f"{_HEADLESS} -dpl 2",
    ),
    Spread(
        VLLM,
        "expert-dp",
        f"-dp 2 --enable-expert-parallel {_VLLM_NODES}",
        has_experts=True,
        caches=2,
        follower_flags=_HEADLESS,
    ),
    Spread(
        VLLM,
        "hybrid-dp",
        f"-dp 3 -dpl 2 -dpr 0 --api-server-count 1 {_VLLM_RANKS}",
        caches=2,
        copies=3,
        follower_flags="-dpl 1 -dpr 2",
        every_api=True,
    ),
    Spread(
        VLLM,
        "external-dp",
        f"-dp 2 --enable-expert-parallel --data-parallel-rank {{rank}} {_VLLM_RANKS}",
        has_experts=True,
        every_api=True,
    ),
    Spread(SGLANG, "tensor", f"--tp-size 2 {_SGLANG_NODES}"),
    Spread(SGLANG, "pipeline", f"--pp-size 2 {_SGLANG_NODES}", has_experts=True),
    Spread(
        SGLANG,
        "attention-dp",
        f"--tp-size 2 --attn-dp-size 2 {_SGLANG_NODES}",
        has_experts=True,
        caches=2,
    ),
]


def spread_named(name):
    return next(spread for spread in SPREADS if str(spread) == name)


@contextmanager
def two_hosts():
    """Gives the network, and the variables of each host. Neither sees the other's TMPDIR."""
    with (
        tempfile.TemporaryDirectory(prefix="h", dir="/tmp") as temporary,
        Network(2, private=[temporary]) as network,
    ):
        yield network, [host.variables | {"TMPDIR": temporary} for host in network.hosts]


@contextmanager
def spread_replica(spread, model, directory, *flags, via=None, **variables):
    """Gives the network, the leader and the follower. `via` turns recovery on."""
    directory.mkdir(parents=True, exist_ok=True)
    trust.create(directory / "peers.pem")
    variables["LLM_RECOVER_PEER_CERTIFICATE"] = directory / "peers.pem"
    via = spread.kind.supervisor if via is None else via
    with two_hosts() as (network, own_variables), ExitStack() as replicas:
        started = []
        for host, own in zip(network.hosts, own_variables, strict=True):
            words = spread.flags_on(host.number, network.hosts[0].address)
            replica = Protected(
                spread.kind,
                directory / f"host{host.number}",
                *(*words, *flags, "--host", "0.0.0.0"),
                model=model,
                env=spread.environment(**own, **variables),
                via=(*host.via, *via),
            )
            replica.url = f"http://{host.address}:{replica.port}"
            started.append(replicas.enter_context(replica))
        yield network, *started
