"""Times each recovery by phase, and remembers the latest."""

import logging
import time
from collections import deque
from collections.abc import Mapping

from llm_recover.engine.control import Recovery

logger = logging.getLogger(__name__)

_KEPT = 1000


class Recoveries:
    """A recovery's phases add up to its duration, from the detection of the failure."""

    def __init__(self) -> None:
        self.finished: deque[Recovery] = deque(maxlen=_KEPT)
        self._current = Recovery("", "", 0, {}, "")
        self._marked_at = 0.0

    def begin(self, cause: str, reason: str) -> None:
        self._current = Recovery(cause, "", 0, {}, reason.partition("\n")[0])
        self._marked_at = time.monotonic()

    def blame(self, cause: str, reason: str) -> None:
        """The real cause has come to light while the recovery is under way."""
        self._current.cause, self._current.reason = cause, reason

    def mark(self, phase: str, parts: Mapping[str, float] | None = None) -> None:
        """Book the time since the last mark: to `parts` as given, and the rest to `phase`."""
        now, parts = time.monotonic(), parts or {}
        rest = now - self._marked_at - sum(parts.values())
        for name, seconds in {**parts, phase: rest}.items():
            self._current.phases[name] = self._current.phases.get(name, 0) + seconds
        self._marked_at = now

    def finish(self, path: str, engine: str) -> None:
        recovery = self._current
        recovery.path, recovery.seconds = path, sum(recovery.phases.values())
        self.finished.append(recovery)
        logger.info(
            "recovered by %s in %.1f ms; %s is serving (%s)",
            path,
            recovery.seconds * 1000,
            engine,
            format_phases(recovery.phases),
        )


def format_phases(phases: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in phases.items())
