"""What the supervisor tells the policy. An event is a fact, and never a conclusion."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from llm_recover.policy.device_faults import Fault
from llm_recover.policy.symptoms import Symptoms

Cause = Literal["exit", "hang", "device", "planned"]


class Timer(Enum):
    RETRY = auto()  # ends a back-off
    CALM = auto()  # nothing has failed for a good while
    CAPTURE = auto()  # another capture may be tried
    KV_SETTLED = auto()  # no more reports are to be expected from before the last promotion
    HOSTS = auto()  # an absent host has been waited for long enough


# About one engine. The table in `rules` says what each does in each phase.


@dataclass(frozen=True)
class Ready:
    """It has passed the canary, and has parked if it is a shadow."""

    engine: str


@dataclass(frozen=True)
class CanaryFailed:
    engine: str
    reason: str
    by_rebuild: bool  # it had rebuilt its model, which can explain this
    has_checksums: bool  # so the weights can be verified


@dataclass(frozen=True)
class Promoted:
    engine: str
    kept_tokens: int = 0


@dataclass(frozen=True)
class Failed:
    engine: str
    reason: str
    cause: Cause = "exit"
    by_rebuild: bool = False  # it had rebuilt its model, which can explain this
    is_unwatched: bool = False  # we would not have heard of an error of its GPU
    snapshot_is_unusable: bool = False  # no clone of that snapshot can ever start
    held_struck_request: bool = False  # an earlier engine has failed under one of its requests
    has_lost_gms: bool = False  # the replica's own GMS has died since the latest start began
    symptoms: Symptoms = field(default_factory=Symptoms)

    def with_more(self, symptoms: Symptoms) -> "Failed":
        return replace(self, symptoms=self.symptoms.joined(symptoms))


@dataclass(frozen=True)
class Gone:
    """Its processes have ended, and so its memory is free."""

    engine: str


# About the replica.


@dataclass(frozen=True)
class Begun:
    pass


@dataclass(frozen=True)
class Answered:
    """The serving engine has done real work."""


@dataclass(frozen=True)
class TimerExpired:
    timer: Timer


@dataclass(frozen=True)
class Fenced:
    engine: str
    is_proved: bool  # or else it may write on


@dataclass(frozen=True)
class AlsoFailed:
    """Another host saw the same engine fail, before it heard of the kill."""

    engine: str
    symptoms: Symptoms


@dataclass(frozen=True)
class HostsChanged:
    """The hosts that are not simply there, by name. A replica that has several says this first."""

    absent: tuple[str, ...] = ()
    silent: tuple[str, ...] = ()
    leaving: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostLost:
    """Its parts have ended. It follows the change that makes the host absent."""

    reason: str


@dataclass(frozen=True)
class DeviceUsed:
    """Weights are about to come onto it, or are there."""

    device: str


@dataclass(frozen=True)
class DeviceFaulted:
    fault: Fault


@dataclass(frozen=True)
class VerificationBegan:
    engine: str


@dataclass(frozen=True)
class Verified:
    engine: str
    mismatch: str | None  # why the weights cannot be trusted, if so


class CaptureOutcome(Enum):
    SAVED = auto()
    GAVE_WAY = auto()  # to a recovery
    ENGINE_DIED = auto()
    HOLDS_SETTINGS = auto()  # of clients', which must not be stored
    WEIGHTS_DIFFER = auto()  # from their checksums
    FAILED = auto()


@dataclass(frozen=True)
class CaptureEnded:
    engine: str
    outcome: CaptureOutcome
    reason: str = ""


@dataclass(frozen=True)
class SnapshotDamaged:
    """Found as it was unpacked, before any clone has failed of it."""

    reason: str


@dataclass(frozen=True)
class ReloadAsked:
    """Only while an engine serves, and no other reload is under way."""


@dataclass(frozen=True)
class ReloadDue:
    """The candidate is ready, and no request needs the old engine."""

    why_no_kv: str | None


@dataclass(frozen=True)
class ReloadCancelled:
    reason: str


@dataclass(frozen=True)
class Stopped:
    pass


EngineEvent = Ready | CanaryFailed | Promoted | Failed | Gone
ReplicaEvent = (
    Begun
    | Answered
    | TimerExpired
    | Fenced
    | AlsoFailed
    | HostsChanged
    | HostLost
    | DeviceUsed
    | DeviceFaulted
    | VerificationBegan
    | Verified
    | CaptureEnded
    | SnapshotDamaged
    | ReloadAsked
    | ReloadDue
    | ReloadCancelled
    | Stopped
)
Event = EngineEvent | ReplicaEvent
