"""The messages on the supervisor's socket. A connection's first message says what it is for.

`Join` opens the lifeline of one engine process, `Ready` the command channel of one engine,
and `GetStatus` is answered once.
"""

from typing import Literal

from msgspec import Struct

from llm_recover.engine.canary import Canary
from llm_recover.engine.plugin import Endpoint
from llm_recover.gms.protocol import SetKey
from llm_recover.wire import Codec, Message

VERSION = 1

# The role marker. A process that has these is part of an engine, and starts no supervisor.
ENGINE_VARIABLE = "LLM_RECOVER_ENGINE_ID"
SOCKET_VARIABLE = "LLM_RECOVER_CONTROL_SOCKET"


class WeightsPlan(Struct, frozen=True):
    source: str  # the checkpoint's identity
    gms_socket: str
    key: SetKey
    read_from_disk: bool


class KvPlan(Struct, frozen=True):
    available_bytes: int  # what the engine's KV planner is told is free
    blocks: int
    shadow_allocator_limit: int = 0  # caps on torch's allocator, on a GPU
    serving_allocator_limit: int = 0


class RankPlan(Struct, frozen=True):
    """What one rank of the first engine settled, for the same rank of every later engine."""

    weights: WeightsPlan
    kv: KvPlan


class Join(Message):
    """Carries the descriptor of the process's death notice."""

    engine: str
    process: str


class Assignment(Message):
    """The reply to `Join`."""

    engine: str
    http_socket: str
    endpoint: Endpoint
    gms_sockets: list[str]
    timeout: float
    shadows: int
    shadow_memory: int | None
    plans: list[RankPlan]  # empty for the first engine; every other one starts as a shadow
    reload_weights: bool  # the weights in GMS are gone or in doubt
    beside_primary: bool

    @property
    def is_shadow(self) -> bool:
        return bool(self.plans)

    def inherited_kv(self, rank: int) -> KvPlan | None:
        return self.plans[rank].kv if self.plans else None


class Fatal(Message):
    reason: str


class Leftover(Message):
    """A file to delete once the engine is dead."""

    path: str


class Ready(Message):
    """The engine has scored the canary, and is parked if it is a shadow."""

    engine: str
    canary: Canary
    plans: list[RankPlan]


# `check` asks whether the engine knows itself to be failing; `ping` waits for its main loop.
Operation = Literal["promote", "check", "ping"]


class Command(Message):
    id: int
    operation: Operation
    timeout: float


class Result(Message):
    id: int
    phases: dict[str, float]
    error: str | None = None


class GetStatus(Message):
    pass


class EngineStatus(Struct):
    id: str
    state: Literal["starting", "serving", "parked"]
    started_from: Literal["cold", "gms"]
    pids: list[int]
    start_seconds: float | None


class GmsStatus(Struct):
    pid: int | None
    committed_bytes: int


class Recovery(Struct):
    cause: str
    path: str
    seconds: float
    phases: dict[str, float]
    reason: str


class Status(Message):
    state: Literal["starting", "serving", "recovering", "stopping"]
    address: str
    pid: int
    engines: list[EngineStatus]
    gms: GmsStatus
    recoveries: list[Recovery]
    alerts: list[str]


ToSupervisor = Join | Fatal | Leftover | Ready | Result | GetStatus
FromSupervisor = Assignment | Command | Status

SUPERVISOR: Codec[ToSupervisor] = Codec(VERSION, ToSupervisor)
CLIENT: Codec[FromSupervisor] = Codec(VERSION, FromSupervisor)
