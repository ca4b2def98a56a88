"""Admits requests to one engine. While suspects have their turns, everybody else waits outside."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from llm_recover.gateway.background import Background
from llm_recover.gateway.poison.inquiry import Case
from llm_recover.policy.poison import turns
from llm_recover.policy.poison.suspicion import Record, Run, Scene
from llm_recover.system.waiting import ends_within

_IDLE_POLL_SECONDS = 0.01
_IDLE_POLLS = 3000
# A request that has just been cancelled may still be on its way to the scheduler.
_IDLE_POLLS_IN_A_ROW = 2
_tickets = itertools.count()

# Within it, the engine's other gateways stand back. It gives whether they have left it idle.
Floor = Callable[[], AbstractAsyncContextManager[bool]]


def only_gateway() -> AbstractAsyncContextManager[bool]:
    return nullcontext(True)


class Stay(Run):
    """A run, and the means to end it early."""

    def __init__(self, case: Case, is_resumed: bool, can_be_suspended: Callable[[], bool]) -> None:
        super().__init__(case, asyncio.get_running_loop().time(), is_resumed)
        self.case = case
        self.ticket = next(_tickets)
        self.can_be_suspended = can_be_suspended
        self.suspension = asyncio.timeout(None)  # whoever relays the request does so within it
        self.in_turn = False


class Entrance:
    """`has_work` asks the engine's scheduler."""

    def __init__(
        self, has_work: Callable[[], Awaitable[bool]], floor: Floor = only_gateway
    ) -> None:
        self._has_work = has_work
        self._floor = floor
        self._is_standing_back = False
        self._stays: dict[int, Stay] = {}  # by ticket
        self._suspects: set[Record] = set()  # those that wait for a turn
        self._group: set[Record] = set()  # whose turn it is, until the engine is idle again
        self._unproven: set[Record] = set()  # of the group
        self._passed: set[Record] = set()
        self._is_alone = False
        self._is_in_turns = False
        self._is_closed = False
        self._suspended: list[Stay] = []  # the engine may still be at work on them
        self._changed = asyncio.Event()
        self._proved = asyncio.Event()
        self._background = Background()
        self.waiting = 0

    def begin_turns(self) -> None:
        if not self._is_in_turns and not self._is_closed:
            self._is_in_turns = True
            self._background.start(self._give_turns())

    async def stand_back(self) -> bool:
        """For the turns of another gateway, until `go_on`. Returns whether the engine is idle."""
        self._is_standing_back = True
        return await self._clear_engine()

    def go_on(self) -> None:
        self._is_standing_back = False
        self._suspended = []
        self._announce()

    async def wait(self, case: Case) -> None:
        """Until the request may enter, or the engine has failed."""
        if case.is_suspect and case not in self._passed and case not in self._group:
            self._suspects.add(case)
            self.begin_turns()
        if not self._must_wait(case):
            return
        self.waiting += 1
        try:
            while self._must_wait(case):
                await self._changed.wait()
        finally:
            self.waiting -= 1
            self._suspects.discard(case)

    def enter(self, stay: Stay) -> None:
        stay.in_turn = stay.case in self._unproven
        stay.is_alone = stay.in_turn and self._is_alone
        self._stays[stay.ticket] = stay

    def saw_output(self, stay: Stay) -> None:
        stay.outputs += 1
        stay.case.has_new_output = True
        if stay.in_turn and turns.has_passed_early(stay):
            self._excuse(stay.case)

    def name(self, ticket: int, name: str) -> None:
        if stay := self._stays.get(ticket):
            stay.names.append(name)

    def leave(self, stay: Stay) -> None:
        del self._stays[stay.ticket]

    def request_ended(self, case: Case, was_answered: bool) -> None:
        if case in self._unproven and not was_answered and turns.may_repeat_turn(case):
            self._group.remove(case)
            case.missed_turns += 1
        self._excuse(case)

    def close(self) -> Scene:
        """The engine has failed, or is no longer wanted. Those that wait go on to the next."""
        self._is_closed = True
        self._background.cancel()
        self._announce()
        stays = {stay.case: stay for stay in (*self._suspended, *self._stays.values())}
        # A request whose body is still coming has had no effect.
        runs = [stay for stay in stays.values() if stay.case.digest and stay.case.is_open]
        now = asyncio.get_running_loop().time()
        return Scene(now, runs, bool(self._group), self._is_standing_back)

    def _excuse(self, case: Case) -> None:
        """Its turn need not go on for its sake."""
        if case in self._unproven:
            self._unproven.remove(case)
            self._proved.set()

    def _must_wait(self, case: Case) -> bool:
        if self._is_closed:
            return False
        return self._is_standing_back or (self._is_in_turns and case not in self._unproven)

    async def _give_turns(self) -> None:
        try:
            async with self._floor() as are_others_idle:
                for turns_taken in itertools.count():
                    is_idle = await self._clear_engine() and are_others_idle
                    if self._suspects:
                        group = turns.next_group(self._suspects, turns_taken)
                        await self._give_turn(group, is_idle)
                    if not self._suspects:
                        break
        finally:
            self._end_solitude()
            self._group = set()
            self._unproven = set()
            self._suspended = []
            self._is_in_turns = False
            self._announce()

    async def _clear_engine(self) -> bool:
        """Send out all that can come back. Returns whether the engine is idle after that."""
        for stay in self._stays.values():
            if stay.can_be_suspended() and not stay.suspension.expired():
                stay.suspension.reschedule(0)
                self._suspended.append(stay)
        if any(not stay.can_be_suspended() for stay in self._stays.values()):
            return False
        idle_polls = 0
        for _ in range(_IDLE_POLLS):
            await asyncio.sleep(_IDLE_POLL_SECONDS)
            if self._is_closed:
                break
            idle_polls = 0 if await self._has_work() else idle_polls + 1
            if idle_polls == _IDLE_POLLS_IN_A_ROW:
                self._suspended = []
                return True
        return False

    async def _give_turn(self, group: list[Record], is_idle: bool) -> None:
        self._end_solitude()
        self._suspects.difference_update(group)
        self._group = set(group)
        self._unproven = set(group)
        self._is_alone = is_idle and len(group) == 1
        self._announce()
        await ends_within(turns.longest_turn(group), self._until_all_are_proven())
        self._unproven = set()
        self._passed.update(self._group)
        for record in self._group:
            record.pass_turn()

    async def _until_all_are_proven(self) -> None:
        while self._unproven:
            self._proved.clear()
            await self._proved.wait()

    def _end_solitude(self) -> None:
        if not self._is_closed:  # or they are evidence
            for stay in (*self._suspended, *self._stays.values()):
                stay.is_alone = False

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
