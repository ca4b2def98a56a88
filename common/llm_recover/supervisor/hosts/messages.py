"""What hosts say to each other. None of it is a command line, an environment or a pickle.

Only the leader has a policy. It tells each follower what to do with its part of an engine, and the
follower reports what it sees there.

A follower belongs to the replica for one *session*. That outlasts broken connections, for as long
as the follower has its *lease*: from the sending of each `Beat` that is answered, `lease_seconds`
more. When the lease ends the follower kills its parts. The leader waits a little longer, from the
last beat that it got, and then counts them as gone. A new session begins without any part.
"""

import re
from typing import Any

from msgspec import Struct

from llm_recover.contract import control
from llm_recover.contract.canary import Canary
from llm_recover.contract.hosts import Seat
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.operations import Operation
from llm_recover.contract.pins import Input, Location, Pin
from llm_recover.contract.plans import RankPlan
from llm_recover.contract.status import HostStatus, Status
from llm_recover.policy import actions, events
from llm_recover.policy.device_faults import Fault
from llm_recover.policy.poison.origin import Failure
from llm_recover.supervisor.hosts.likeness import Likeness
from llm_recover.supervisor.launcher import Bond
from llm_recover.system.wire import Codec, Message

VERSION = 1

BEAT_SECONDS = 0.5
# Without a word for so long, readiness fails on both sides.
SILENCE_SECONDS = 1.5


class Report(Struct):
    """What the leader needs to know of a host without asking."""

    status: HostStatus
    alerts: list[str]
    steps: dict[str, dict[int, int]]  # by engine and data-parallel rank
    unwatched: list[str]  # its GPUs whose errors it would not hear of
    has_struck_requests: bool


# To a follower, about its parts.


class StartPart(Operation[None]):
    start: actions.Start
    bond: Bond
    plans: list[RankPlan]
    canary: Canary | None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"e\d+", self.start.engine):  # it becomes the name of a folder
            raise ValueError("that is not an engine's name")


class PartsAreReady(Operation[None]):
    engine: str
    plans: list[RankPlan]


class EndPart(Operation[None]):
    """Kills it at once, and answers when its processes are gone."""

    engine: str


class Fence(Operation[bool]):
    """Answers whether it is proved that no killed part can write to the KV cache."""


class LendKv(Operation[None]):
    engine: str


class DropKv(Operation[None]):
    pass


class KeepWeights(Operation[None]):
    plans: list[RankPlan]


class DiscardWeights(Operation[None]):
    corrupt_devices: list[str]


class Checksums(Operation[list[str]]):
    engine: str


class Describe(Operation[Report]):
    pass


# To a follower, about its port.


class Outlook(Operation[None]):
    """What its probes are to answer."""

    trouble_with_hosts: str | None
    awaiting_shadow: bool = False
    shadow_can_take_over: bool = False


class Hold(Operation[None]):
    pass


class Route(Operation[None]):
    engine: str
    failure: Failure | None


class TakeOver(Operation[Promotion | None]):
    """Promotes through the host's own API server. The answer is None if the part has failed."""

    engine: str
    verdict: KvVerdict


class Pause(Operation[None]):
    """For a handover. Answers once the successor could finish every open request."""

    successor: str | None
    timeout: float


class Unpause(Operation[None]):
    pass


class StandBack(Operation[bool]):
    """Another gateway has the floor. Answers whether this one has left the engine idle."""

    engine: str


class GoOn(Operation[None]):
    engine: str


class FinishRequests(Operation[None]):
    """Answers when those that are open now have ended."""


# To the leader.


class PartReady(Operation[None]):
    engine: str
    ready: control.Ready


class PartFailed(Operation[None]):
    failed: events.Failed


class RanLoader(Operation[None]):
    engine: str
    reason: str


class DeviceUsed(Operation[None]):
    device: str


class DeviceFaulted(Operation[None]):
    fault: Fault


class Answered(Operation[None]):
    pass


class TakeFloor(Operation[bool]):
    engine: str


class LeaveFloor(Operation[None]):
    engine: str


class LeadersPin(Struct):
    location: Location
    commit: str | None
    digests: dict[str, str]  # as `inputs.samples` gives them


class DescribePin(Operation[LeadersPin]):
    input: Input


class ListAdapters(Operation[list[Pin]]):
    pass


class GetStatus(Operation[Status]):
    pass


class FailOver(Operation[Status]):
    timeout: float


class Leave(Operation[None]):
    """The follower is to stop. Answers when no open request needs its part any more."""


ForParts = (
    StartPart
    | PartsAreReady
    | EndPart
    | Fence
    | LendKv
    | DropKv
    | KeepWeights
    | DiscardWeights
    | Checksums
    | Describe
)
ForPort = Outlook | Hold | Route | TakeOver | Pause | Unpause | StandBack | GoOn | FinishRequests
_Facts = PartReady | PartFailed | RanLoader | DeviceUsed | DeviceFaulted | Answered
_Wishes = TakeFloor | LeaveFloor | DescribePin | ListAdapters | GetStatus | FailOver | Leave
Request = ForParts | ForPort | _Facts | _Wishes


# The frames on a connection.


class Hello(Message):
    """The first. It gets `Welcome`, `StartAnew` or `Refused`."""

    seat: Seat
    run: str  # random, for as long as the follower's supervisor lives
    likeness: Likeness
    leaders_run: str | None  # of the leader that it has followed so far
    session: str | None  # the one to go on with


class Terms(Struct):
    """The leader's options, as far as they concern a follower's parts."""

    shadows: int
    shadow_memory: int | None
    keep_kv: bool
    hang_timeout: float
    start_timeout: float


class Welcome(Message):
    leaders_run: str
    session: str
    lease_seconds: float
    terms: Terms


class StartAnew(Message):
    """The session is over."""

    is_new_leader: bool = False
    gpu_needs_reset: bool = False


class Refused(Message):
    reason: str


class Farewell(Message):
    """From a follower that has killed its parts, and ends."""

    reason: str


class Beat(Message):
    sent_at: float  # on the follower's clock
    received: int  # the number of the last `Call` or `Answer`
    report: Report


class BeatAnswer(Message):
    sent_at: float
    received: int


class Call(Message):
    number: int
    request: Request
    wants_answer: bool


class Answer(Message):
    number: int
    call: int
    value: Any = None  # of the type that the request names
    error: str | None = None


Frame = Hello | Welcome | StartAnew | Refused | Farewell | Beat | BeatAnswer | Call | Answer
CODEC: Codec[Frame] = Codec(VERSION, Frame)
