"""The leader's view of one follower's lease."""

from collections.abc import Callable

from llm_recover.supervisor.hosts.messages import SILENCE_SECONDS
from llm_recover.system import tasks
from llm_recover.system.waiting import Countdown

# For the follower to kill its parts in.
_MARGIN_SECONDS = 1


class Lease:
    """It runs down only while we run, and so never ends before the follower's own."""

    def __init__(
        self, seconds: float, on_silence: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self._seconds = seconds
        self._on_silence = tasks.must_not_fail()(on_silence)
        self._on_end = tasks.must_not_fail()(on_end)
        self._countdown = Countdown(SILENCE_SECONDS, self._fall_silent)

    def renew(self) -> None:
        self._countdown.cancel()
        self._countdown = Countdown(SILENCE_SECONDS, self._fall_silent)

    def cancel(self) -> None:
        self._countdown.cancel()

    def _fall_silent(self) -> None:
        rest = self._seconds - SILENCE_SECONDS + _MARGIN_SECONDS
        self._countdown = Countdown(rest, self._on_end)
        self._on_silence()
