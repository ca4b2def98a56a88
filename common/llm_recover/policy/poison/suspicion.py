"""What each failure of an engine means for the requests that it held.

A failure that may be a request's doing is a strike against each of them. Two strikes with no
progress between them make a suspect, and so do four whatever its progress. A request is convicted
only when an engine fails by itself, as one has failed under that request's first run, and either
held nothing else or names it in its error. Where the evidence falls short of that and engines go on
failing, the request is given up in doubt.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from llm_recover.policy.poison.origin import Failure, Origin

STALLS_OF_A_SUSPECT = 2
STRIKES_OF_A_SUSPECT = 4
# Fewer than the crashes in a row that end a replica, so that no request can end one.
MAX_STRIKES = 7
# More than one, because a journal is a little behind its engine, and the next makes up for that.
OUTPUTS_FOR_PROGRESS = 4
# An engine that has given a request output for so long can bear it.
SECONDS_TO_FORGET = 10
# A shorter name, which a client may have chosen, could be in an error by chance.
_SHORTEST_NAME = 8


class Verdict(Enum):
    CONVICTED = auto()
    IN_DOUBT = auto()  # the fault may be ours, or that of several requests together


@dataclass(eq=False)
class Record:
    """The failures that one request has been through."""

    arrived_at: float
    strikes: int = 0
    stalls: int = 0  # the latest strikes, with no progress between them
    missed_turns: int = 0  # its client left before they were over
    last_run_seconds: float = 0
    last_run_outputs: int = 0
    fresh_signatures: set[str] = field(default_factory=set)  # of failures while it was not resumed
    verdict: Verdict | None = None

    @property
    def is_suspect(self) -> bool:
        return self.stalls >= STALLS_OF_A_SUSPECT or self.strikes >= STRIKES_OF_A_SUSPECT

    def relieve(self) -> None:
        """The failures have another explanation. One more without progress makes it a suspect."""
        self.strikes = min(self.strikes, 1)
        self.stalls = min(self.stalls, 1)

    def pass_turn(self) -> None:
        self.stalls = 0

    def clear(self) -> None:
        self.strikes = 0
        self.stalls = 0
        self.fresh_signatures.clear()


@dataclass(eq=False)
class Run:
    """One request's stay in one engine."""

    record: Record
    began_at: float
    is_resumed: bool
    is_alone: bool = False  # it had a turn of its own, on an idle engine
    outputs: int = 0
    names: list[str] = field(default_factory=list)  # the engine's own for it

    @property
    def has_progressed(self) -> bool:
        return self.outputs >= OUTPUTS_FOR_PROGRESS


@dataclass(frozen=True)
class Scene:
    """What an engine held when it failed."""

    failed_at: float
    runs: Collection[Run]
    was_in_a_turn: bool  # so all other requests were kept out
    stood_back: bool = False  # for the turns of another host's gateway


def judge(failure: Failure, scene: Scene, struck: Collection[Record]) -> None:
    """Update the records. `struck` are all that have a strike so far, wherever they are."""
    present = {run.record for run in scene.runs}
    if failure.origin is Origin.HARDWARE:  # which may have caused the earlier failures too
        for record in present.union(struck):
            record.clear()
        return
    for run in scene.runs:
        if run.has_progressed and scene.failed_at - run.began_at > SECONDS_TO_FORGET:
            run.record.clear()
    if failure.origin is Origin.OUTSIDE:
        return
    if scene.stood_back:
        for record in set(struck) - present:
            record.relieve()
    if not present:
        return
    for run in scene.runs:
        _strike(run, failure, scene.failed_at)
    if culprit := _culprit(failure, scene.runs):
        culprit.verdict = Verdict.CONVICTED
        present = {culprit}
    if culprit or scene.was_in_a_turn:
        for record in {*struck, *(run.record for run in scene.runs)} - present:
            record.relieve()
    for run in scene.runs:
        if run.record.verdict is None and _is_hopeless(run, failure):
            run.record.verdict = Verdict.IN_DOUBT


def _strike(run: Run, failure: Failure, failed_at: float) -> None:
    record = run.record
    record.strikes += 1
    record.stalls = 1 if run.has_progressed else record.stalls + 1
    record.last_run_seconds = failed_at - run.began_at
    record.last_run_outputs = run.outputs
    if failure.origin is Origin.OWN and not run.is_resumed:
        record.fresh_signatures.add(failure.signature)


def _culprit(failure: Failure, runs: Collection[Run]) -> Record | None:
    if failure.origin is not Origin.OWN:
        return None
    alone = [run for run in runs if run.is_alone and not run.has_progressed]
    named = [run for run in runs if _is_named(run, failure.message)]
    accused = alone or named
    if len(accused) != 1:
        return None
    record = accused[0].record
    is_repeated = record.strikes > 1 and failure.signature in record.fresh_signatures
    return record if is_repeated else None


def _is_named(run: Run, message: str) -> bool:
    return any(len(name) >= _SHORTEST_NAME and name in message for name in run.names)


def _is_hopeless(run: Run, failure: Failure) -> bool:
    """Whether more engines would be spent on it, with no better evidence to come of that."""
    record = run.record
    if record.strikes >= MAX_STRIKES:
        return True
    if not run.is_alone or failure.origin is not Origin.OWN:
        return False
    return not run.has_progressed or record.strikes > STRIKES_OF_A_SUSPECT
