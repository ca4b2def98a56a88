"""What the supervisor can ask of an engine's processes. Each names the type of its answer.

A process that is asked for one that it does not offer answers with an error.
"""

from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct

from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.client_state import Adapter, Call
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.roles import Place

AnswerT = TypeVar("AnswerT")


class Operation(Struct, Generic[AnswerT], tag=True):
    @classmethod
    def answer_type(cls) -> Any:
        (base,) = vars(cls)["__orig_bases__"]
        (answer,) = get_args(base)
        return answer


# The API server offers these.


class Check(Operation[None]):
    """Fails if the engine knows that it is failing."""


class Ping(Operation[bool]):
    """Waits for the scheduler's loop, and answers whether that has work."""

    dp: int | None = None  # only that of this data-parallel rank


class Promote(Operation[Promotion]):
    """Takes over the KV cache, which no earlier engine can write any more, and resumes."""

    timeout: float
    verdict: KvVerdict


class Connect(Operation[None]):
    """After a promotion that asks for it: opens the cache to peers, stores and host pools."""


class SetAdapters(Operation[dict[str, str]]):
    """Answers with the reason for each adapter that it could not load."""

    wanted: dict[str, Adapter]


class Replay(Operation[bool]):
    """Answers whether the engine has accepted the call."""

    call: Call


class Answer(Operation[None]):
    """After a promotion: runs a request of its own to its end."""


class Release(Operation[None]):
    """Gives up what ranks share with each other. It comes before `Suspend`."""


class Prove(Operation[None]):
    """After a suspension: scores the canary, parks, and reports `Ready` again."""


# The process that holds the rank offers these.


class Checksum(Operation[str]):
    rank: Place


class SaveWeights(Operation[Summary]):
    rank: Place
    path: str
    compress: bool


# Every process offers these.


class Progress(Struct, frozen=True):
    steps: int  # the model's steps and layers so far
    task: int | None  # the number of the quick task that is under way


class Pulse(Operation[Progress]):
    pass


class Stacks(Operation[str]):
    pass


class Suspend(Operation[list[str]]):
    """Detaches from all outside the engine, and waits for `Resume`. Lists the imported files."""


AnyOperation = (
    Check
    | Ping
    | Promote
    | Connect
    | SetAdapters
    | Replay
    | Answer
    | Release
    | Prove
    | Checksum
    | SaveWeights
    | Pulse
    | Stacks
    | Suspend
)
