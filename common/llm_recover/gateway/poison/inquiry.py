"""Keeps the requests' records from one engine to the next, and remembers the convicted."""

import asyncio
import logging
from collections.abc import MutableMapping
from dataclasses import dataclass
from http import HTTPStatus

from cachetools import TTLCache

from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.policy.poison.origin import Failure, Origin
from llm_recover.policy.poison.suspicion import Record, Scene, Verdict, judge

logger = logging.getLogger(__name__)

REMEMBERED_REQUESTS = 10_000
REMEMBERED_SECONDS = 3600


@dataclass(eq=False)
class Case(Record):
    digest: bytes | None = None  # once its whole body has come
    caller: str = ""  # for the log
    is_open: bool = True  # its client waits for the answer
    has_new_output: bool = False  # since an engine last failed under it


class Inquiry:
    def __init__(self) -> None:
        clock = asyncio.get_running_loop().time
        self._convicted: MutableMapping[bytes, None]
        self._convicted = TTLCache(REMEMBERED_REQUESTS, REMEMBERED_SECONDS, clock)
        # Their clients have gone, as one does that times out in a recovery, and may try again.
        self._departed: MutableMapping[bytes, Case]
        self._departed = TTLCache(REMEMBERED_REQUESTS, REMEMBERED_SECONDS, clock)
        self._has_memories = False  # spares the usual request two look-ups
        self._involved: set[Case] = set()  # open requests with a strike, or that await judgement
        self._scene: Scene | None = None

    @property
    def has_strikes(self) -> bool:
        return bool(self._involved)

    @property
    def has_suspects(self) -> bool:
        return any(case.is_suspect and case.verdict is None for case in self._involved)

    def recognise(self, case: Case, digest: bytes) -> Case:
        """The case to go on with: that of an earlier sending, if its client left it open."""
        case.digest = digest
        if not self._has_memories or (earlier := self._departed.pop(digest, None)) is None:
            return case
        earlier.verdict = None
        earlier.is_open = True
        self._involved.add(earlier)
        return earlier

    def require_no_verdict(self, case: Case) -> None:
        if case.verdict is Verdict.CONVICTED or self._was_convicted(case):
            # Not a 5xx, which clients would answer by sending it again.
            raise RefusalError(
                HTTPStatus.UNPROCESSABLE_ENTITY,
                "engines have failed under this request, and it is taken for the cause",
            )
        if case.verdict is Verdict.IN_DOUBT:
            raise unavailable(f"{case.strikes} engines failed while they held this request")

    def secure(self, scene: Scene) -> None:
        """An engine has failed. Why it did is known only when the next one is ready."""
        self._scene = scene
        for run in scene.runs:
            assert isinstance(run.record, Case)
            run.record.has_new_output = False
            self._involved.add(run.record)

    def conclude(self, failure: Failure) -> list[Case]:
        """Returns the cases that this failure has brought to a verdict."""
        if self._scene is None:
            return []
        cases = [*self._involved, *self._departed.values()]
        undecided = [case for case in cases if case.verdict is None]
        judge(failure, self._scene, undecided)
        if self._scene.runs and failure.origin in (Origin.OWN, Origin.UNKNOWN):
            how = failure.signature or "an end that could not be seen"
            logger.info("a strike against %d request(s), for %s", len(self._scene.runs), how)
        self._scene = None
        self._involved = {case for case in self._involved if case.strikes}
        decided = [case for case in undecided if case.verdict]
        for case in decided:
            if case.verdict is Verdict.CONVICTED and case.digest:
                self._convicted[case.digest] = None
                self._has_memories = True
        return decided

    def leave(self, case: Case, was_answered: bool) -> None:
        case.is_open = False
        if case not in self._involved:
            return
        self._involved.remove(case)
        # Strikes must not pass on and on among equal requests that their clients abort.
        has_done_well = was_answered or case.has_new_output
        if case.digest and not has_done_well and case.verdict is not Verdict.CONVICTED:
            self._departed[case.digest] = case
            self._has_memories = True

    def _was_convicted(self, case: Case) -> bool:
        return self._has_memories and case.digest in self._convicted
