"""How long to wait before the next start when engines keep failing, and when to give up.

A crash is the failure of a serving engine. Crashes are in a row until an engine answers a request,
or nothing has failed for a good while.
"""

from llm_recover.policy.actions import Action, RaiseAlert, SetTimer
from llm_recover.policy.events import Timer

CALM_SECONDS = 60
FREE_CRASHES = 2  # so many in a row are followed by a start at once
MAX_CRASHES = 8
MAX_SECONDS = 300
ALERT = "engines"


class BackOff:
    def __init__(self) -> None:
        self.reason: str | None = None  # why no engine may start now
        self.last_failure = ""
        self.crashes = 0
        self._shadow_failures = 0

    @property
    def has_crashed_too_often(self) -> bool:
        return self.crashes >= MAX_CRASHES

    def crashed(self) -> list[Action]:
        self.crashes += 1
        self.end()  # a shadow's failures must not delay a recovery
        if self.crashes <= FREE_CRASHES or self.has_crashed_too_often:
            return []
        return self._begin("engines keep failing", self.crashes - FREE_CRASHES)

    def shadow_failed(self, had_parked: bool) -> list[Action]:
        self._shadow_failures += 1
        if had_parked and self._shadow_failures == 1:
            return []
        return self._begin("no shadow could be prepared", self._shadow_failures)

    def end(self) -> None:
        self.reason = None

    def forget_crashes(self) -> None:
        self.crashes = 0

    def forget_shadow_failures(self) -> None:
        self._shadow_failures = 0

    def _begin(self, reason: str, times_in_a_row: int) -> list[Action]:
        seconds = min(2 ** (times_in_a_row - 1), MAX_SECONDS)
        self.reason = f"{reason}, so the next start is put off by {seconds} s"
        alert = RaiseAlert(ALERT, f"{reason}: {self.last_failure}", seconds)
        return [alert, SetTimer(Timer.RETRY, seconds)]
