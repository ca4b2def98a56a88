"""How the leader's replica reaches the other hosts. Each request goes to all of them at once."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import msgspec

from llm_recover.contract import control
from llm_recover.contract.hosts import Hosts, Seat
from llm_recover.contract.operations import AnswerT, Operation
from llm_recover.contract.plans import RankPlan
from llm_recover.policy import actions, events
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.line import Line, LineClosedError, Reply
from llm_recover.supervisor.hosts.readiness import Readiness
from llm_recover.supervisor.launcher import Bond
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.system import ports

# So that a part that comes late cannot meet a later engine.
_RESTING_PORT_BLOCKS = 8


@dataclass
class Member:
    seat: Seat
    line: Line
    report: messages.Report | None = None  # the latest
    is_silent: bool = False
    is_leaving: bool = False


class Replies(Generic[AnswerT]):
    """In the order of the seats."""

    def __init__(self, replies: Sequence[Reply[AnswerT]]) -> None:
        self._replies = replies

    async def of_all(self) -> list[AnswerT]:
        return [await reply for reply in self._replies]

    async def of_those_left(self) -> list[AnswerT]:
        answers = []
        for reply in self._replies:
            with suppress(LineClosedError):
                answers.append(await reply)
        return answers


@dataclass
class _Parts:
    """What the leader knows of one engine's parts elsewhere."""

    readiness: Readiness = field(default_factory=Readiness)
    ports: "ports.Block | None" = None
    first_failure: events.Failed | None = None
    ending: Replies[None] | None = None


class Followers:
    def __init__(self, hosts: Hosts | None) -> None:
        self.members: dict[str, Member] = {}  # by name
        self.outlook = messages.Outlook(None)
        self._hosts = hosts
        self._parts: dict[str, _Parts] = {}  # by engine
        self._resting_ports: deque[ports.Block] = deque()

    @property
    def in_order(self) -> list[Member]:
        return sorted(self.members.values(), key=lambda member: member.seat.first)

    @property
    def with_api(self) -> list[Member]:
        return [member for member in self.in_order if member.seat.has_api]

    @property
    def reports(self) -> dict[str, messages.Report]:
        return {member.seat.name: member.report for member in self.in_order if member.report}

    def tell(self, request: Operation[None], among: Sequence[Member] | None = None) -> None:
        for member in self.in_order if among is None else among:
            member.line.tell(request)

    def ask(
        self, request: Operation[AnswerT], among: Sequence[Member] | None = None
    ) -> Replies[AnswerT]:
        asked = self.in_order if among is None else among
        return Replies([member.line.ask(request) for member in asked])

    def mirror(self, action: actions.Action) -> None:
        """Pass on what the policy asks, as far as that needs nothing of the leader's own part."""
        match action:
            case actions.Start(engine):
                self._parts[engine] = _Parts()
            case actions.Kill(engine):
                self._parts[engine].ending = self.ask(messages.EndPart(engine))
            case actions.Hold():
                self.tell(messages.Hold())
            case actions.Promote(engine):
                self.tell(messages.LendKv(engine))
            case actions.Route(engine, _, failure):
                self.tell(messages.Route(engine, failure))
            case actions.DropKv():
                self.tell(messages.DropKv())
            case actions.Discard(corrupt_devices):
                self.tell(messages.DiscardWeights(corrupt_devices))

    def bond_for(self, engine: str) -> Bond:
        if self._hosts is None:
            return Bond()
        block = ports.Block()
        self._parts[engine].ports = block
        return Bond(block.first)

    def start(self, start: actions.Start, bond: Bond, baseline: Baseline) -> None:
        if self._parts[start.engine].ending:
            return
        for member in self.in_order:
            plans = plans_for(member.seat, baseline.plans)
            member.line.tell(messages.StartPart(start, bond, plans, baseline.canary))

    def add_ready(
        self, engine: str, seat: Seat | None, ready: control.Ready
    ) -> control.Ready | None:
        """The whole engine's, once every API server has reported. The leader's has no `seat`."""
        readiness = self._parts[engine].readiness
        whole = readiness.add(seat, ready, awaited=len(self.with_api))
        if whole:
            for member in self.in_order:
                member.line.tell(
                    messages.PartsAreReady(engine, plans_for(member.seat, whole.plans))
                )
        return whole

    def keep_weights(self, baseline: Baseline, among: Sequence[Member] | None = None) -> None:
        for member in self.in_order if among is None else among:
            member.line.tell(messages.KeepWeights(plans_for(member.seat, baseline.plans)))

    def note_failure(self, failed: events.Failed) -> None:
        self._parts[failed.engine].first_failure = failed

    def with_their_facts(self, failed: events.Failed) -> events.Failed:
        reports = self.reports.values()
        theirs = self._parts[failed.engine].first_failure or failed
        return replace(
            failed,
            by_rebuild=failed.by_rebuild or theirs.by_rebuild,
            is_unwatched=failed.is_unwatched or any(report.unwatched for report in reports),
            held_struck_request=failed.held_struck_request
            or any(report.has_struck_requests for report in reports),
            has_lost_gms=failed.has_lost_gms or theirs.has_lost_gms,
            symptoms=theirs.symptoms.joined(failed.symptoms),
        )

    async def until_ended(self, engine: str) -> None:
        """A lost host's part counts as ended."""
        if (parts := self._parts.get(engine)) and parts.ending:
            await parts.ending.of_those_left()

    def forget(self, engine: str) -> None:
        if block := self._parts.pop(engine).ports:
            self._resting_ports.append(block)
        if len(self._resting_ports) > _RESTING_PORT_BLOCKS:
            self._resting_ports.popleft().close()

    def show(self, outlook: messages.Outlook) -> None:
        if outlook != self.outlook:
            self.outlook = outlook
            self.tell(outlook)

    @contextmanager
    def paused(self, successor: str | None, timeout: float) -> Iterator[Replies[Any]]:
        """Their gateways, for a handover."""
        try:
            yield self.ask(messages.Pause(successor, timeout), self.with_api)
        finally:
            self.tell(messages.Unpause(), self.with_api)

    def close(self) -> None:
        for block in self._resting_ports:
            block.close()


def plans_for(seat: Seat, plans: Sequence[RankPlan]) -> list[RankPlan]:
    """Without the other hosts' lists of files, which for a large model are megabytes."""
    return [plan if plan.weights.host == seat.name else without_files(plan) for plan in plans]


def without_files(plan: RankPlan) -> RankPlan:
    weights = msgspec.structs.replace(plan.weights, files={})
    return msgspec.structs.replace(plan, weights=weights)
