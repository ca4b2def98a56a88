"""Who holds the KV cache, and how far the next engine may trust it.

One engine holds it at a time. When that one is killed it is fenced, and no other is promoted until
the fence has ended. The next engine's verdict is the worst of these:

    KEEP    the holder was ended from outside, or by a handover
    VERIFY  it failed by itself, or its GPU is not watched: a kernel may have written anywhere
    EMPTY   a device's memory is in doubt, the pages were given up, or the holder failed by itself
            on trial: soon after it adopted blocks, or under a request that had met a failure before
"""

from collections.abc import Collection
from dataclasses import dataclass

from llm_recover.contract.kv import KvVerdict
from llm_recover.policy.actions import DropKv, Fence, Promote
from llm_recover.policy.device_faults import Fault
from llm_recover.policy.events import AlsoFailed, Failed
from llm_recover.policy.poison.origin import Origin, explain

# A fault that is reported within this time of a promotion may have come before it.
SETTLING_SECONDS = 5

OFF = "keep-kv is off"
NOT_FENCED = "nothing proved that the last engine had stopped writing"
NEW_WEIGHTS = "the weights were loaded anew"
HOST_LOST = "a host was lost"
REPEATED_FAILURE = "engines failed one after another, and a block may be the cause"
_NO_CACHE = "there was no cache yet"
_HARDWARE = "a GPU reported a fault of its hardware"


@dataclass(frozen=True)
class _Trust:
    verdict: KvVerdict
    why_none_kept: str  # if it comes to that


_FULL_TRUST = _Trust(KvVerdict.KEEP, "the cache held no complete block")
_TRUST_IN_CHECKSUMS = _Trust(KvVerdict.VERIFY, "the cache held no block with a matching checksum")


class KvCache:
    def __init__(self, is_kept: bool) -> None:
        self.holder: str | None = None
        self._is_kept = is_kept
        self._fenced: str | None = None  # a killed holder, until its fence has ended
        self._has_asked_for_fence = False
        self._next = _Trust(KvVerdict.EMPTY, _NO_CACHE)
        self._granted = _FULL_TRUST  # to a holder that is still being promoted
        self._failed: Failed | None = None
        self._is_on_trial = False
        self._is_settling = False

    @property
    def reason_to_wait(self) -> str | None:
        return self._fenced and f"{self._fenced} may still be writing to the KV cache"

    @property
    def late_doubt(self) -> str | None:
        """Why the holder must not go on with the blocks that it has just adopted."""
        is_doubted = self._next.verdict is KvVerdict.EMPTY
        return self._next.why_none_kept if self._is_settling and is_doubted else None

    def give_to_first(self, engine: str) -> None:
        self.holder = engine
        self._next = _FULL_TRUST

    def promote(self, engine: str, faults: Collection[Fault]) -> Promote:
        if self._failed:
            self._distrust(self._judge(self._failed, faults))
        self._granted = self._next if self._is_kept else _Trust(KvVerdict.EMPTY, OFF)
        self._next = _FULL_TRUST
        self._failed = None
        self._is_on_trial = self._granted.verdict is not KvVerdict.EMPTY
        self.holder = engine
        return Promote(engine, self._granted.verdict, self._granted.why_none_kept)

    def promoted(self, kept_tokens: int) -> None:
        self._granted = _FULL_TRUST
        self._is_on_trial = kept_tokens > 0
        self._is_settling = kept_tokens > 0

    def settle(self) -> None:
        self._is_settling = False

    def end_trial(self) -> None:
        self._is_on_trial = False

    def require_checksums(self) -> None:
        self._distrust(_TRUST_IN_CHECKSUMS)

    def doubt(self, reason: str) -> None:
        self._distrust(_Trust(KvVerdict.EMPTY, reason))

    def drop(self, reason: str) -> DropKv:
        self.doubt(reason)
        return DropKv()

    def engine_failed(self, failed: Failed) -> None:
        if failed.engine == self.holder:
            self._failed = failed

    def also_failed(self, also: AlsoFailed) -> None:
        if self._failed and self._failed.engine == also.engine:
            self._failed = self._failed.with_more(also.symptoms)

    def engine_killed(self, engine: str) -> None:
        if engine != self.holder:
            return
        self.holder = None
        self._is_settling = False
        self._distrust(self._granted)  # it may not have carried its verdict out
        if self._is_kept:
            self._fenced = engine
            self._has_asked_for_fence = False

    def next_fence(self) -> Fence | None:
        if self._fenced is None or self._has_asked_for_fence:
            return None
        self._has_asked_for_fence = True
        return Fence(self._fenced)

    def fence_ended(self, engine: str) -> None:
        if engine == self._fenced:
            self._fenced = None

    def _judge(self, failed: Failed, faults: Collection[Fault]) -> _Trust:
        origin = explain(failed, faults).origin
        if origin is Origin.HARDWARE:
            return _Trust(KvVerdict.EMPTY, _HARDWARE)
        if origin is not Origin.OUTSIDE and (self._is_on_trial or failed.held_struck_request):
            return _Trust(KvVerdict.EMPTY, REPEATED_FAILURE)
        if origin is not Origin.OUTSIDE or failed.is_unwatched:
            return _TRUST_IN_CHECKSUMS
        return _FULL_TRUST

    def _distrust(self, trust: _Trust) -> None:
        if trust.verdict > self._next.verdict:
            self._next = trust
