"""The messages on the supervisor's socket. A connection's first message says what it is for.

`Join` opens the lifeline of one engine process. Every other opening is answered once, and `Reload`
also with its progress.

A command line must be able to operate a replica of an earlier release. So the frames' version
stays, and what an operator sends or gets may only gain fields that have defaults.
"""

import signal
from typing import Any

from msgspec import field, structs

from llm_recover.contract.canary import Canary
from llm_recover.contract.client_state import Adapter, Setting
from llm_recover.contract.hosts import Rendezvous
from llm_recover.contract.kv_events import Announced, KvEvents, ListAnnounced
from llm_recover.contract.operations import AnyOperation
from llm_recover.contract.pins import Input, Location
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.contract.plugin import Endpoint
from llm_recover.contract.roles import Place, Role
from llm_recover.contract.status import Status
from llm_recover.gms.protocol import SetKey
from llm_recover.system.wire import Codec, Message

VERSION = 2  # of all between a supervisor and its engines, which must have the same
_FRAMES_VERSION = 1

# A process that has these is part of an engine, and starts no supervisor.
ENGINE_VARIABLE = "LLM_RECOVER_ENGINE_ID"
SOCKET_VARIABLE = "LLM_RECOVER_CONTROL_SOCKET"

# Has a process print its stacks when its lifeline cannot answer. In one that runs it could crash.
PRINT_STACKS = signal.SIGRTMIN + 5
# In an engine's scratch folder. Each suspended process waits on one of these for `Resume`.
WAKE_SOCKETS = "wake-*.sock"


class Join(Message):
    """Carries the descriptor of the process's death notice."""

    engine: str
    role: Role
    place: Place
    ranks: list[Place]  # those that it holds already, as a process does that is resumed
    version: int = 0


class HoldsRank(Message):
    """The process now takes the operations for this rank."""

    place: Place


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
    keep_kv: bool
    seed: int  # for a clone's random state; the ranks of one engine must share theirs
    secret: str  # known to this engine's processes alone
    canary: Canary | None = None  # the one to reproduce; None for the first engine
    rendezvous: Rendezvous | None = None  # if the engine has parts on several hosts
    # For a clone: what this replica's command calls each input, by its pinned path.
    typed_names: dict[str, str] = field(default_factory=dict)
    is_candidate: bool = False  # of a reload: `plans` and `canary` are of another command

    @property
    def host(self) -> str:
        return self.rendezvous.seat.name if self.rendezvous else ""

    @property
    def is_shadow(self) -> bool:
        return bool(self.plans)

    def inherited_kv(self, rank: int) -> KvPlan | None:
        """`rank` counts all ranks of the engine, in the order of their places.

        A candidate gets the same bytes, and 0 for the blocks, which it counts by itself.
        """
        if self.is_candidate:
            return structs.replace(self.plans[rank].kv, blocks=0)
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


class WritesWeights(Message):
    """The set is to be removed from GMS if the engine is a candidate, and is given up."""

    key: SetKey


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


class NamesRequest(Message):
    """What the engine calls the request with this ticket, and so what an error would call it."""

    ticket: int
    name: str


class PinInput(Message):
    input: Input
    engine: str = ""


class PinAdapter(Message):
    input: Input


class FindAdapter(Message):
    """Gets this host's `Pinned` copy of the adapter that another host has pinned at `path`."""

    path: str


class Pinned(Message):
    location: Location


class SaveResponse(Message):
    """A stored response of the Responses API, in a form that only engines read. Gets `Saved`."""

    id: str
    record: bytes


class Saved(Message):
    pass


class FindResponse(Message):
    id: str


class FoundResponse(Message):
    record: bytes | None


class BorrowKvPages(Message):
    """Gets a `KvLoan` of the allocations that the last engine had under this name, or new ones."""

    name: str
    device: str
    sizes: list[int]


class BorrowKvTable(Message):
    """The same for one piece of host memory. A new one holds zeros."""

    name: str
    size: int


class KvLoan(Message):
    """`Descriptors` follow until each allocation has one. It has none if GMS cannot be reached."""

    id: str = ""
    allocations: int = 0
    shortage: str | None = None  # the device has no room now


class Descriptors(Message):
    pass


class Command(Message):
    id: int
    operation: AnyOperation


class Result(Message):
    id: int
    answer: Any = None  # of the type that the operation names
    error: str | None = None


class Resume(Message):
    """To a suspended process, on a socket of its own. It joins anew, and then sends a `Result`."""

    engine: str
    control_socket: str


class FailOver(Message):
    timeout: float  # for the answers that are being streamed


class Reload(Message):
    """It is cancelled if the connection ends before the handover."""

    command: list[str]  # empty for the same again
    variables: dict[str, str]  # those that change
    directory: str  # the caller's
    timeout: float  # for the requests that need the old engine


class Progress(Message):
    text: str


class Refused(Message):
    reason: str


class GetStatus(Message):
    pass


# What an engine says that concerns the whole replica.
News = AdaptersChanged | SettingChanged | NamesRequest | UsesDevice
BorrowKv = BorrowKvPages | BorrowKvTable
_OfItself = Fatal | HoldsRank | Leftover | Ready | RunsLoader | WritesWeights
_OnLifeline = _OfItself | Result | News | BorrowKv | KvEvents
_FromEngine = PinInput | PinAdapter | FindAdapter | SaveResponse | FindResponse | ListAnnounced
ToSupervisor = Join | GetStatus | FailOver | Reload | _FromEngine | _OnLifeline
_ToEngine = Pinned | Saved | FoundResponse | KvLoan | Descriptors | Announced
FromSupervisor = Assignment | Command | Resume | Status | Progress | Refused | _ToEngine

SUPERVISOR: Codec[ToSupervisor] = Codec(_FRAMES_VERSION, ToSupervisor)
CLIENT: Codec[FromSupervisor] = Codec(_FRAMES_VERSION, FromSupervisor)
