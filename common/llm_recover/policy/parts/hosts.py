"""Whether all hosts are there. Every engine needs each of them, so no step is taken without one.

    silent    it may come back with all its parts. Nothing is killed for that
    leaving   it has been told to stop, and waits for the open requests
    absent    it has not come yet, or is lost, and so is its part of every engine

The wait for an absent host costs no rung, and has a deadline.
"""

from llm_recover.policy.actions import Action, GiveUp, SetTimer
from llm_recover.policy.events import HostsChanged, Timer


class Attendance:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._latest = HostsChanged()

    @property
    def absent(self) -> tuple[str, ...]:
        return self._latest.absent

    @property
    def reason_to_wait(self) -> str | None:
        latest = self._latest
        if latest.absent:
            return f"{', '.join(latest.absent)} must join"
        if latest.silent:
            return f"there is no word from {', '.join(latest.silent)}"
        if latest.leaving:
            return f"the supervisor of {', '.join(latest.leaving)} is stopping"
        return None

    def change(self, change: HostsChanged) -> list[Action]:
        was_complete = not self._latest.absent
        self._latest = change
        if was_complete and change.absent:
            return [SetTimer(Timer.HOSTS, self._patience_seconds)]
        return []

    def at_deadline(self) -> GiveUp | None:
        if absent := ", ".join(self._latest.absent):
            return GiveUp(f"{absent} did not join within {self._patience_seconds:g} s")
        return None
