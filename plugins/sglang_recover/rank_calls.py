"""What the API server asks of the schedulers, and how they reply.

A call goes over SGLang's own RPC, which brings it to all ranks between the same two steps. Each
rank replies on a socket of ours: SGLang's replies lack the earlier stages of a pipeline, and do not
say which data-parallel rank has sent them. Over several hosts anybody can reach that socket, so a
reply follows the engine's secret.

`SchedulerRank` implements the methods, in a module that the API server does not import, because
that would import the model loader.
"""

from pathlib import Path
from typing import Protocol

from msgspec import Raw, Struct
from sglang.srt.utils.network import NetworkAddress

from llm_recover.contract.control import Assignment
from llm_recover.contract.hosts import address_of, is_loopback
from llm_recover.contract.kv import Promotion
from llm_recover.contract.plans import RankPlan
from llm_recover.contract.roles import Place
from llm_recover.system import ports

# It tells our requests from SGLang's own.
PREFIX = "recover_"
CALL_NUMBER = "call"  # among a request's parameters


class Reply(Struct):
    call: int
    place: Place
    cache: int  # ranks with the same number have the same requests, and divide one KV cache
    result: Raw


def reply_address(assignment: Assignment, to_bind: bool = False) -> str:
    rendezvous = assignment.rendezvous
    if rendezvous is None:
        return f"ipc://{Path(assignment.http_socket).with_name('ranks.sock')}"
    host = NetworkAddress.resolve_host(rendezvous.leader_host)
    if to_bind and not is_loopback(rendezvous.leader_host):
        host = "::" if ":" in host else "0.0.0.0"
    last_port = rendezvous.first_port + ports.BLOCK - 1  # SGLang uses the first fourteen
    return f"tcp://{address_of(host, last_port)}"


class RankCalls(Protocol):
    def recover_plan(self) -> RankPlan: ...

    def recover_is_idle(self) -> bool: ...

    def recover_has_work(self) -> bool:
        """Whether it has requests that could run now."""

    def recover_warm_up(self) -> None:
        """Go from parked to the warm-up state, in which only short prompts are admitted."""

    def recover_park(self) -> None:
        """Admit nothing, reset the caches and drop the KV pages. The scheduler must be idle."""

    def recover_promote(self, timeout: float, verdict: int) -> Promotion:
        """Take over the KV cache by the `KvVerdict`, and admit requests.

        It waits at most `timeout` seconds for room.
        """

    def recover_connect(self, typed_names: dict[str, str]) -> None:
        """Take the host pool, and meet the stores and peers. The scheduler must be idle."""

    def recover_forget_peer(self, address: str) -> None:
        """The prefill server with this bootstrap address has another engine now."""
