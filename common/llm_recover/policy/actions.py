"""What the policy asks of the supervisor, and the event that answers each request."""

from dataclasses import dataclass

from llm_recover.contract.kv import KvVerdict
from llm_recover.contract.plans import Rung, Source
from llm_recover.policy.events import Cause, Timer
from llm_recover.policy.poison.origin import Failure
from llm_recover.policy.roster import Phase


@dataclass(frozen=True)
class Start:
    """Report `Ready` or `CanaryFailed`."""

    engine: str
    source: Source
    is_first: bool = False  # it settles the baseline anew, and is never parked
    beside_primary: bool = False
    run_loader: bool = False  # instead of rebuilding the model
    may_be_captured: bool = False
    is_candidate: bool = False  # of a reload, and so with its command


@dataclass(frozen=True)
class AdoptWeights:
    """The engine has loaded the weights. Keep them in GMS, and give its plans to later engines."""

    engine: str


@dataclass(frozen=True)
class Promote:
    """Report `Promoted`."""

    engine: str
    kv_verdict: KvVerdict
    why_none_kept: str  # for the operator, if the engine keeps nothing


@dataclass(frozen=True)
class Fence:
    """Report `Fenced` when the killed engine cannot write to the KV cache, or at a deadline."""

    engine: str


@dataclass(frozen=True)
class DropKv:
    """Give up the KV cache's pages. The next engine gets fresh ones."""


@dataclass(frozen=True)
class Route:
    """Send traffic to the engine. `rung` is how it recovered the replica; the first has none."""

    engine: str
    rung: Rung | None
    failure: Failure | None = None  # of the engine that served before it


@dataclass(frozen=True)
class Hold:
    """A recovery begins: cut the serving engine off, hold requests, and interrupt any capture."""

    cause: Cause
    reason: str


@dataclass(frozen=True)
class Kill:
    """Report `Gone` once the engine's processes are."""

    engine: str
    was: Phase


@dataclass(frozen=True)
class Capture:
    """Report `Ready` when the engine is parked again, and `CaptureEnded` in any case."""

    engine: str


@dataclass(frozen=True)
class RejectSnapshot:
    reason: str


@dataclass(frozen=True)
class CommitReload:
    """From now on every engine is started as the candidate was."""


@dataclass(frozen=True)
class AbandonReload:
    reason: str


@dataclass(frozen=True)
class Verify:
    """Have it compare the weights with their checksums. Report `VerificationBegan`, `Verified`."""

    engine: str


@dataclass(frozen=True)
class BlameDevice:
    """Give this as the cause of the recovery that is under way."""

    reason: str


@dataclass(frozen=True)
class Discard:
    """Remove from GMS the weights, and whatever else lies on these devices."""

    corrupt_devices: list[str]


@dataclass(frozen=True)
class SetTimer:
    """Report `TimerExpired`. It replaces any earlier setting of that timer."""

    timer: Timer
    seconds: float


@dataclass(frozen=True)
class ReportFailure:
    """Log it, and keep the engine's last output."""

    engine: str
    reason: str


@dataclass(frozen=True)
class Warn:
    text: str


@dataclass(frozen=True)
class RaiseAlert:
    """It replaces any earlier alert on that subject."""

    subject: str
    text: str
    retry_seconds: float | None = None


@dataclass(frozen=True)
class ClearAlert:
    subject: str


@dataclass(frozen=True)
class GiveUp:
    reason: str
    gpu_needs_reset: bool = False


Notice = ReportFailure | BlameDevice | Warn | RaiseAlert | ClearAlert
Action = (
    Start
    | AdoptWeights
    | Promote
    | Fence
    | DropKv
    | Route
    | Hold
    | Kill
    | Capture
    | RejectSnapshot
    | CommitReload
    | AbandonReload
    | Verify
    | Discard
    | SetTimer
    | GiveUp
    | Notice
)


@dataclass(frozen=True)
class Wait:
    """Nothing is to be done until the next event."""

    reason: str | None  # a sentence for `status`; None if the replica has all that it should


Step = list[Action] | Wait
