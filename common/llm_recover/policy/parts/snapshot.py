"""When a snapshot is wanted, when it is given up, and when a capture is tried again."""

from dataclasses import dataclass

from llm_recover.policy.actions import (
    Action,
    ClearAlert,
    RaiseAlert,
    RejectSnapshot,
    SetTimer,
    Warn,
)
from llm_recover.policy.events import CaptureEnded, CaptureOutcome, Timer
from llm_recover.policy.parts.devices import Devices

# Clones that may fail in a row. One from a snapshot that has worked more likely had bad luck.
CHANCES_IF_UNPROVEN = 2
CHANCES_IF_PROVEN = 6
# Each capture takes the shadow away for a while.
RETRY_SECONDS = (5, 15, 60, 300, 3600)

_ALERT = "snapshot"
_SEVERAL_GPUS = (
    "no snapshot is taken of an engine on several GPUs, unless you set --recover-snapshot-multi-gpu"
)


@dataclass(frozen=True)
class SnapshotRules:
    is_enabled: bool = False
    on_several_gpus: bool = False
    is_stored: bool = False  # a usable one exists at the start


class SnapshotState:
    def __init__(self, rules: SnapshotRules, devices: Devices) -> None:
        self.is_usable = rules.is_stored
        self.is_wanted = False  # as soon as a shadow is parked
        self.donor: str | None = None  # the engine whose capture has not ended
        self._rules = rules
        self._devices = devices
        self._chances = CHANCES_IF_UNPROVEN
        self._setbacks = 0

    @property
    def is_possible(self) -> bool:
        fits = len(self._devices.names) <= 1 or self._rules.on_several_gpus
        return self._rules.is_enabled and fits

    @property
    def is_missing(self) -> bool:
        """A shadow is to be captured, so it must hold nothing that a client has set."""
        return self.is_possible and not self.is_usable

    def weights_loaded(self) -> list[Action]:
        if not self._rules.is_enabled:
            return []
        if not self.is_possible:
            return [Warn(_SEVERAL_GPUS)]
        actions = self._reject("the weights were loaded anew")
        self.want_if_missing()
        return actions

    def command_changed(self) -> None:
        self.is_usable = False
        self._chances = CHANCES_IF_UNPROVEN
        self._setbacks = 0
        self.want_if_missing()

    def want_if_missing(self) -> None:
        self.is_wanted = self.is_missing and self.donor is None

    def clone_worked(self) -> None:
        self._chances = CHANCES_IF_PROVEN
        self._setbacks = 0

    def clone_failed(self, reason: str, snapshot_is_unusable: bool) -> list[Action]:
        if not self.is_usable:
            return []
        self._chances -= 1
        if snapshot_is_unusable:
            actions = self._reject(reason)
        elif self._chances == 0:
            actions = self._reject(f"its clones keep failing, the last because {reason}")
        else:
            return []
        return [*actions, SetTimer(Timer.CAPTURE, self._next_delay())]

    def capture_began(self, engine: str) -> None:
        self.is_wanted = False
        self.donor = engine

    def capture_ended(self, ending: CaptureEnded) -> list[Action]:
        self.donor = None
        match ending.outcome:
            case CaptureOutcome.SAVED:
                self.is_usable = True
                return [ClearAlert(_ALERT)]
            case CaptureOutcome.GAVE_WAY | CaptureOutcome.HOLDS_SETTINGS:
                self.want_if_missing()
                return []
            case CaptureOutcome.ENGINE_DIED:
                return [SetTimer(Timer.CAPTURE, self._next_delay())]
            case CaptureOutcome.FAILED | CaptureOutcome.WEIGHTS_DIFFER:
                delay = self._next_delay()
                alert = RaiseAlert(_ALERT, f"no snapshot could be taken: {ending.reason}", delay)
                return [alert, SetTimer(Timer.CAPTURE, delay)]

    def _reject(self, reason: str) -> list[Action]:
        self._chances = CHANCES_IF_UNPROVEN
        if not self.is_usable:
            return []
        self.is_usable = False
        return [RejectSnapshot(reason)]

    def _next_delay(self) -> float:
        delay = RETRY_SECONDS[min(self._setbacks, len(RETRY_SECONDS) - 1)]
        self._setbacks += 1
        return delay
