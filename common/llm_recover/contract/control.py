"""The messages on the supervisor's socket. A connection's first message says what it is for.

`Join` opens the lifeline of one engine process. Every other opening is answered once.
"""

from typing import Any, Literal

from msgspec import Struct

from llm_recover.contract.canary import Canary
from llm_recover.contract.pins import Input, Location, name_in
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.contract.plugin import Endpoint
from llm_recover.contract.status import Status
from llm_recover.system.wire import Codec, Message

VERSION = 1

# The role marker. A process that has these is part of an engine, and starts no supervisor.
ENGINE_VARIABLE = "LLM_RECOVER_ENGINE_ID"
SOCKET_VARIABLE = "LLM_RECOVER_CONTROL_SOCKET"

# The process that runs the agent. It speaks for the engine as a whole.
SERVER = "API server"


class Adapter(Struct, frozen=True):
    path: str
    typed_path: str
    options: dict[str, Any]

    @property
    def is_pinned(self) -> bool:
        return name_in(self.path) != self.path


class Call(Struct, frozen=True):
    """A request to one of the engine's routes, without its headers."""

    method: str
    path: str
    query: bytes
    body: bytes


class Setting(Struct, frozen=True):
    """Something that a client has set through a route."""

    about: str  # for messages, so it holds nothing of the request
    call: Call | None  # sets it in another engine; None if nothing can
    while_parked: bool = False  # or else only once the engine is promoted
    undo: Call | None = None  # for a parked engine that has it, when it is withdrawn
    is_essential: bool = True  # an engine that lacks it must not serve


class Join(Message):
    """Carries the descriptor of the process's death notice."""

    engine: str
    process: str


class Assignment(Message):
    """The reply to `Join`. Carries the end of a pipe that tethers the process to the supervisor."""

    engine: str
    http_socket: str
    endpoint: Endpoint
    gms_sockets: list[str]
    timeout: float
    shadows: int
    shadow_memory: int | None
    plans: list[RankPlan]  # empty for the first engine; every other one starts as a shadow
    reload_weights: bool  # the weights in GMS are gone or in doubt
    run_loader: bool  # instead of rebuilding the model on the meta device
    beside_primary: bool
    seed: int  # for a clone's random state; the ranks of one engine must share theirs
    canary: Canary | None = None  # the one to reproduce; None for the first engine

    @property
    def is_shadow(self) -> bool:
        return bool(self.plans)

    def inherited_kv(self, rank: int) -> KvPlan | None:
        return self.plans[rank].kv if self.plans else None


class Fatal(Message):
    reason: str
    fits_rebuild: bool = False  # a wrongly rebuilt model could cause this


class UsesDevice(Message):
    """A rank is about to load its weights on this device, or to attach to them."""

    device: str


class RunsLoader(Message):
    """Shadows cannot rebuild this engine's model, and so run the ordinary loader again."""

    reason: str


class Leftover(Message):
    """A file to delete once the engine is dead."""

    path: str


class Ready(Message):
    """The engine has scored the canary, and is parked if it is a shadow."""

    canary: Canary
    plans: list[RankPlan]
    adapters: dict[str, Adapter]  # those that its command names
    loaded: dict[str, str]  # digests of its tokenizer, its template and so on


class AdaptersChanged(Message):
    """A client has loaded a LoRA adapter, or unloaded it."""

    name: str
    adapter: Adapter | None


class SettingChanged(Message):
    """It replaces any earlier setting of this subject."""

    subject: str
    setting: Setting | None


class PinInput(Message):
    input: Input


class PinAdapter(Message):
    input: Input


class Pinned(Message):
    location: Location


Operation = Literal[
    # For the API server
    "check",  # fails if the engine knows itself to be failing
    "ping",  # waits for the scheduler's loop, and says whether that has work
    "set_adapters",
    "replay",  # a `Call`
    "promote",
    "release",  # gives up what ranks share with each other, before `suspend`
    "prove",  # after `Resume`: scores the canary, parks and reports `Ready` again
    # For every process. One that an operation does not concern answers with no values.
    "pulse",
    "stacks",
    "checksum",
    "save_weights",
    "suspend",  # detaches from everything outside the engine, and waits for `Resume`
]
Values = dict[str, Any]


class Command(Message):
    id: int
    operation: Operation
    arguments: Values


class Result(Message):
    id: int
    values: Values
    error: str | None = None


class Resume(Message):
    """To a suspended process, on a socket of its own. It joins anew, and then sends a `Result`."""

    engine: str
    control_socket: str


class FailOver(Message):
    timeout: float  # for the answers that are being streamed


class Refused(Message):
    reason: str


class GetStatus(Message):
    pass


# What an engine says that concerns the whole replica.
News = AdaptersChanged | SettingChanged | UsesDevice | RunsLoader
_OnLifeline = Fatal | Leftover | Ready | Result | News
ToSupervisor = Join | PinInput | PinAdapter | GetStatus | FailOver | _OnLifeline
FromSupervisor = Assignment | Command | Resume | Pinned | Status | Refused

SUPERVISOR: Codec[ToSupervisor] = Codec(VERSION, ToSupervisor)
CLIENT: Codec[FromSupervisor] = Codec(VERSION, FromSupervisor)
