"""What the API server asks of the schedulers, over SGLang's own RPC.

A request carries a method's name and its keyword arguments. `SchedulerRank` implements the methods,
in a module that the API server does not import, because that would import the model loader.
"""

from typing import Protocol

from llm_recover.contract.kv import Promotion
from llm_recover.contract.plans import RankPlan

# It tells our requests from SGLang's own.
PREFIX = "recover_"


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

    def recover_seed(self, rid: str, tokens: str) -> None:
        """The request `rid`, which comes next, has this output already. It gets no reply.

        The token ids are separated by spaces, since SGLang's RPC carries no lists.
        """
