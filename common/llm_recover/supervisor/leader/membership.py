"""Admits followers, keeps their sessions, and tells the policy who is there."""

import asyncio
import functools
import logging
import secrets
from dataclasses import dataclass

from llm_recover.errors import ProtocolError
from llm_recover.policy import events
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.connection import Connection
from llm_recover.supervisor.hosts.followers import Member, without_files
from llm_recover.supervisor.hosts.likeness import likeness_of
from llm_recover.supervisor.hosts.line import Line
from llm_recover.supervisor.leader import seating
from llm_recover.supervisor.leader.hearing import Hearing
from llm_recover.supervisor.leader.lease import Lease
from llm_recover.supervisor.replica import EXIT_GPU_NEEDS_RESET, Replica
from llm_recover.system.console import printable
from llm_recover.system.waiting import ends_within

logger = logging.getLogger(__name__)

_SHORTEST_LEASE_SECONDS = 2 * messages.SILENCE_SECONDS
_LAST_WORDS_SECONDS = 1


@dataclass
class _Session:
    id: str
    member: Member
    lease: Lease


class Membership:
    def __init__(self, replica: Replica) -> None:
        launcher = replica.launcher
        assert launcher.service.hosts is not None
        self._replica = replica
        self._seat = launcher.service.hosts.seat
        self._likeness = likeness_of(launcher.plugin, launcher.service)
        self._lease_seconds = max(launcher.options.hang_timeout, _SHORTEST_LEASE_SECONDS)
        self._run = secrets.token_hex(16)
        self._sessions: dict[str, _Session] = {}  # by name, as is the next
        self._runs: dict[str, str] = {}  # of the supervisor that had the seat last
        self._hearing = Hearing(replica, self._report_change)
        self._conversations = 0
        self._is_closed = False
        self._report_change()

    async def admit(self, hello: messages.Hello, connection: Connection) -> None:
        """Returns when the connection has ended."""
        session = self._sessions.get(hello.seat.name)
        if session is None or session.id != hello.session:
            if objection := await self._objection(hello):
                await connection.end_with(objection)
                return
            session = self._begin_session(hello)
        connection.send(messages.Welcome(self._run, session.id, self._lease_seconds, self._terms()))
        session.member.line.attach(connection)
        self._conversations += 1
        try:
            self._note_word(session)
            await self._converse(session, connection)
        finally:
            self._conversations -= 1
            if session.member.line.connection is connection:
                self._fall_silent(session.member)

    async def dismiss_all(self) -> None:
        """The leader ends, and so must their parts."""
        self._is_closed = True
        self._replica.report(events.Stopped())  # or it would go on without them
        needs_reset = self._replica.exit_status == EXIT_GPU_NEEDS_RESET
        for session in list(self._sessions.values()):
            self._end_session(session)
            if connection := session.member.line.connection:
                connection.send(messages.StartAnew(gpu_needs_reset=needs_reset))
        await ends_within(_LAST_WORDS_SECONDS, self._until_all_have_hung_up())

    async def _until_all_have_hung_up(self) -> None:
        while self._conversations:
            await asyncio.sleep(0.01)

    async def _objection(
        self, hello: messages.Hello
    ) -> messages.StartAnew | messages.Refused | None:
        is_new_leader = hello.leaders_run not in (None, self._run)
        if is_new_leader or hello.session:
            return messages.StartAnew(is_new_leader)
        reason = seating.misfit(hello.seat, self._seat)
        reason = reason or hello.likeness.difference_from(self._likeness)
        if not reason and self._live_rivals(hello):
            await asyncio.sleep(messages.SILENCE_SECONDS + messages.BEAT_SECONDS)  # it may be dead
            if rivals := self._live_rivals(hello):
                reason = f"another supervisor is {rivals[0].member.seat.name}, and it is alive"
        if reason:
            logger.error("refused %s: %s", hello.seat.name, printable(reason))
            return messages.Refused(f"the leader has refused {hello.seat.name}: {reason}")
        return messages.StartAnew() if self._is_closed else None

    def _rivals(self, hello: messages.Hello) -> list[_Session]:
        sessions = self._sessions.values()
        return [each for each in sessions if seating.overlap(each.member.seat, hello.seat)]

    def _live_rivals(self, hello: messages.Hello) -> list[_Session]:
        return [
            rival
            for rival in self._rivals(hello)
            if not rival.member.is_silent and self._runs[rival.member.seat.name] != hello.run
        ]

    def _begin_session(self, hello: messages.Hello) -> _Session:
        name = hello.seat.name
        is_same_run = self._runs.get(name) == hello.run
        for rival in self._rivals(hello):  # whose parts have ended with its session
            self._lose(rival, "its lease ended" if is_same_run else "its supervisor began anew")
        if not is_same_run:
            self._runs[name] = hello.run
            self._forget_files(name)
        line = Line(name, lambda request: self._hearing.hear(member, request))
        member = Member(hello.seat, line, is_silent=True)
        lease = Lease(
            self._lease_seconds,
            functools.partial(self._fall_silent, member),
            lambda: self._lose(session, f"it was silent for {self._lease_seconds:g} s"),
        )
        session = _Session(secrets.token_hex(16), member, lease)
        self._sessions[name] = session
        followers = self._replica.followers
        followers.members[name] = member
        followers.keep_weights(self._replica.baseline, [member])
        line.tell(followers.outlook)
        logger.info("%s has joined", name)
        return session

    def _forget_files(self, host: str) -> None:
        """A new machine has other inodes. It compares its checkpoint with ours instead."""
        baseline = self._replica.baseline
        baseline.plans = [
            without_files(plan) if plan.weights.host == host else plan for plan in baseline.plans
        ]

    async def _converse(self, session: _Session, connection: Connection) -> None:
        member = session.member
        line = member.line
        while True:
            frame = await connection.receive()
            if line.connection is not connection:
                return
            if not self._is_present(member):  # it is for the follower to hang up
                continue
            match frame:
                case messages.Beat(sent_at, received, report):
                    connection.send(messages.BeatAnswer(sent_at, line.received))
                    line.confirm(received)
                    self._hearing.note_report(member, report)
                    self._note_word(session)
                case messages.Call() | messages.Answer():
                    line.take(frame)
                case messages.Farewell(reason):
                    self._lose(session, printable(reason))
                    return
                case _:
                    raise ProtocolError(f"a follower sent {type(frame).__name__}")

    def _note_word(self, session: _Session) -> None:
        session.lease.renew()
        if session.member.is_silent:
            session.member.is_silent = False
            if session.member.report:
                logger.info("%s is back", session.member.seat.name)
            self._report_change()

    def _fall_silent(self, member: Member) -> None:
        if self._is_present(member) and not member.is_silent:
            member.is_silent = True
            logger.warning("there is no word from %s", member.seat.name)
            self._report_change()

    def _lose(self, session: _Session, why: str) -> None:
        member = session.member
        self._end_session(session)
        if member.line.connection:
            member.line.connection.abort()
        self._report_change()
        self._replica.report(events.HostLost(f"{member.seat.name} is lost: {why}"))

    def _end_session(self, session: _Session) -> None:
        name = session.member.seat.name
        session.lease.cancel()
        session.member.line.close()
        del self._sessions[name]
        del self._replica.followers.members[name]

    def _is_present(self, member: Member) -> bool:
        return self._replica.followers.members.get(member.seat.name) is member

    def _report_change(self) -> None:
        members = self._replica.followers.in_order
        change = events.HostsChanged(
            absent=seating.absent(self._seat, [member.seat for member in members]),
            silent=tuple(member.seat.name for member in members if member.is_silent),
            leaving=tuple(member.seat.name for member in members if member.is_leaving),
        )
        self._replica.report(change)

    def _terms(self) -> messages.Terms:
        options = self._replica.launcher.options
        return messages.Terms(
            options.shadows,
            options.shadow_memory,
            options.keep_kv,
            options.hang_timeout,
            options.start_timeout,
        )
