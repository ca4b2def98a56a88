"""What a process does in its engine, and which part of the model it works on."""

from enum import Enum

from msgspec import Struct


class Role(Enum):
    SERVER = "API server"  # runs the agent, and so speaks for the engine as a whole
    FURTHER_SERVER = "further API server"  # one of several on a socket; it only takes requests
    LAUNCHER = "launcher"  # starts the others, where it is no API server itself
    COORDINATOR = "DP coordinator"  # balances the data-parallel ranks, or hands requests to them
    CORE = "engine core"  # schedules for all the workers
    WORKER = "worker"  # runs its part of the model
    SCHEDULER = "scheduler"  # schedules for itself, and runs its part of the model
    DETOKENIZER = "detokenizer"


class Place(Struct, frozen=True, order=True):
    """Ranks under data, pipeline and tensor parallelism. Plans are listed in this order."""

    dp: int = 0
    pp: int = 0
    tp: int = 0

    def __str__(self) -> str:
        if self.dp or self.pp:
            return f"rank {self.tp} (DP {self.dp}, PP {self.pp})"
        return f"rank {self.tp}"


def title_of(role: Role, place: Place) -> str:
    """How messages name a process."""
    if role in (Role.WORKER, Role.SCHEDULER):
        return f"{role.value} of {place}"
    if role is Role.CORE and place.dp:
        return f"{role.value} of DP {place.dp}"
    return str(role.value)
