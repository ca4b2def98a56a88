"""Times each recovery by phase, remembers the latest, and keeps totals of all."""

import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from llm_recover.contract.status import Recovery
from llm_recover.system.console import printable

logger = logging.getLogger(__name__)

_KEPT = 1000
BUCKET_SECONDS = (
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    120.0,
    300.0,
    600.0,
    math.inf,
)


class Recoveries:
    """A recovery's phases add up to its duration, from the detection of the failure."""

    def __init__(self) -> None:
        self.finished: deque[Recovery] = deque(maxlen=_KEPT)
        self._current = Recovery("", "", 0, {}, "")
        self._marked_at = 0.0
        self.counts: Counter[tuple[str, str]] = Counter()  # by cause and path
        self.within: Counter[tuple[str, float]] = Counter()  # by path and bucket
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by path
        self.kept_tokens = 0
        self._unprotected_before = 0.0
        self._unprotected_since: float | None = None

    @property
    def unprotected_seconds(self) -> float:
        if self._unprotected_since is None:
            return self._unprotected_before
        return self._unprotected_before + time.monotonic() - self._unprotected_since

    def note_protection(self, is_missing: bool) -> None:
        self._unprotected_before = self.unprotected_seconds
        self._unprotected_since = time.monotonic() if is_missing else None

    def begin(self, cause: str, reason: str) -> None:
        self._current = Recovery(cause, "", 0, {}, reason.partition("\n")[0])
        self._marked_at = time.monotonic()

    def blame(self, cause: str, reason: str) -> None:
        """The real cause has come to light while the recovery is under way."""
        self._current.cause = cause
        self._current.reason = reason

    def note_kept(self, tokens: int, why_none: str) -> None:
        self._current.kept_tokens = tokens
        self._current.why_none_kept = None if tokens else why_none

    def mark(self, phase: str, parts: Mapping[str, float] | None = None) -> None:
        """Book the time since the last mark: to `parts` as given, and the rest to `phase`."""
        now = time.monotonic()
        parts = parts or {}
        rest = now - self._marked_at - sum(parts.values())
        for name, seconds in {**parts, phase: rest}.items():
            self._current.phases[name] = self._current.phases.get(name, 0) + seconds
        self._marked_at = now

    def finish(self, path: str, engine: str) -> None:
        recovery = self._current
        recovery.path = path
        recovery.seconds = sum(recovery.phases.values())
        recovery.ended_at = time.time()
        self.finished.append(recovery)
        self._current = Recovery("", "", 0, {}, "")  # so that no late mark changes it
        self.counts[recovery.cause, path] += 1
        self.within.update((path, bound) for bound in BUCKET_SECONDS if recovery.seconds <= bound)
        self.seconds[path] += recovery.seconds
        self.kept_tokens += recovery.kept_tokens
        logger.info(
            "recovered by %s in %.1f ms; %s is serving (%s); %s; %s: %s",
            path,
            recovery.seconds * 1000,
            engine,
            format_phases(recovery.phases),
            describe_kept(recovery),
            recovery.cause,
            printable(recovery.reason),
        )


def describe_kept(recovery: Recovery) -> str:
    if recovery.kept_tokens:
        return f"{recovery.kept_tokens} tokens of the KV cache were kept"
    return f"none of the KV cache was kept ({recovery.why_none_kept})"


def format_phases(phases: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in phases.items())
