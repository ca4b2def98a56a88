"""Tells a hung engine from a busy or an idle one.

An engine hangs if for the whole timeout any of these holds:

- one of its processes is stopped, or its lifeline thread cannot answer;
- an API server's event loop does not come round;
- a process is stuck in one quick task, as a detokenizer may be;
- the scheduler has work or does not answer, and the model completes no step and no layer. Each
  data-parallel rank is judged alone, so that one's steps hide no other's hang.

Each host watches its own part. The steps of the other parts count where the scheduler is judged.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Protocol

from llm_recover.contract import operations
from llm_recover.contract.control import PRINT_STACKS
from llm_recover.contract.operations import AnswerT, Operation
from llm_recover.supervisor.engines.link import CommandError, Link
from llm_recover.supervisor.engines.links import Links
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.system import tasks
from llm_recover.system.processes import is_stopped

logger = logging.getLogger(__name__)

# Progress is seen up to one interval late, and so is its absence.
_INTERVAL_SECONDS = 0.4
# A round that took longer means that we were held up ourselves. The engine is not to blame.
_LONGEST_ROUND_SECONDS = 1.0
# A signalled process prints word by word into a pipe that all share, so they take turns.
_PRINTING_SECONDS = 0.03


class Watched(Protocol):
    links: Links
    tree: ProcessTree
    steps_elsewhere: dict[str, dict[int, int]]  # by host and data-parallel rank
    is_ready: bool
    is_promoting: bool
    is_suspended: bool


class _Question(Generic[AnswerT]):
    """Asked of each process again and again. One is in flight at most, so they cannot pile up."""

    def __init__(self, operation: Operation[AnswerT], on_error: Callable[[str], None]) -> None:
        self.answers: dict[Link, AnswerT] = {}  # the latest
        self._operation = operation
        self._on_error = on_error
        self._in_flight: dict[Link, asyncio.Task[None]] = {}

    def is_unanswered(self, link: Link) -> bool:
        return link in self._in_flight

    def ask_again(self, link: Link) -> None:
        if link not in self._in_flight:
            self._in_flight[link] = tasks.spawn(self._ask(link))

    def cancel(self) -> None:
        for task in self._in_flight.values():
            task.cancel()

    async def _ask(self, link: Link) -> None:
        try:
            self.answers[link] = await link.ask(self._operation)
        except CommandError as error:
            self._on_error(str(error))
        del self._in_flight[link]


class HangWatch:
    def __init__(self, engine: Watched, timeout: float, on_error: Callable[[str], None]) -> None:
        self._engine = engine
        self._timeout = timeout
        self._on_error = on_error
        self._pulse = _Question(operations.Pulse(), self._question_failed)
        self._check = _Question(operations.Check(), self._question_failed)
        self._pings: dict[int, _Question[bool]] = {}  # by data-parallel rank, as are the steps
        self._steps: Counter[int] = Counter()
        self._printers: list[asyncio.Task[Any]] = []

    @property
    def steps_here(self) -> dict[int, int]:
        """By data-parallel rank."""
        steps: Counter[int] = Counter()
        for link in self._engine.links:
            if pulse := self._pulse.answers.get(link):
                steps[link.place.dp] += pulse.steps
        return dict(steps)

    async def until_hung(self) -> str:
        try:
            return await self._watch()
        finally:
            self._pulse.cancel()
            self._check.cancel()
            for ping in self._pings.values():
                ping.cancel()
            for printer in self._printers:
                printer.cancel()

    async def _watch(self) -> str:
        clock = asyncio.get_running_loop().time
        lasted: dict[str, float] = {}  # by sign
        looked_at = clock()
        has_printed = False
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            signs = await self._look()
            elapsed = min(clock() - looked_at, _LONGEST_ROUND_SECONDS)
            looked_at = clock()
            lasted = {sign: lasted.get(sign, 0) + elapsed for sign in signs}
            worst = max(lasted, key=lasted.__getitem__, default="")
            seconds = lasted.get(worst, 0)
            if seconds >= self._timeout:
                if not has_printed:  # slow rounds have stepped over the moment for it
                    self._print_stacks(signs)
                    await asyncio.sleep(_INTERVAL_SECONDS)
                return f"{worst} for {self._timeout:g} s"
            # A round early, so that it costs no recovery time.
            is_nearly_over = seconds > 0 and seconds + _INTERVAL_SECONDS >= self._timeout
            if is_nearly_over and not has_printed:
                self._print_stacks(signs)
            has_printed = is_nearly_over

    async def _look(self) -> list[str]:
        """The signs of a hang in this round."""
        if self._engine.is_suspended:  # CRIU stops its processes
            return []
        if not self._engine.is_ready:  # loading may keep a process from answering for any time
            return await asyncio.to_thread(self._stopped_processes)
        signs = self._signs_in_answers()
        self._ask_again()
        return signs

    def _ask_again(self) -> None:
        links = self._engine.links
        for link in links:
            self._pulse.ask_again(link)
        for server in links.all_servers:
            self._check.ask_again(server)
        ranks = links.data_parallel_ranks.union(*self._engine.steps_elsewhere.values())
        if ranks != self._pings.keys():
            self._ping_anew(ranks)
        for server in links.servers:
            for question in self._pings.values():
                question.ask_again(server)

    def _ping_anew(self, ranks: set[int]) -> None:
        for question in self._pings.values():
            question.cancel()
        self._pings = {}
        for rank in ranks:
            ping = operations.Ping(rank if len(ranks) > 1 else None)
            self._pings[rank] = _Question(ping, self._question_failed)

    def _stopped_processes(self) -> list[str]:
        try:
            pids = self._engine.tree.members()
        except OSError:  # we are out of descriptors, which is no sign against the engine
            return []
        return [f"pid {pid} was stopped" for pid in pids if is_stopped(pid)]

    def _signs_in_answers(self) -> list[str]:
        links = self._engine.links
        signs = [f"{link} did not respond" for link in links if self._pulse.is_unanswered(link)]
        pulses = {link: self._pulse.answers[link] for link in links if link in self._pulse.answers}
        for link, pulse in pulses.items():
            if pulse.task is not None:
                signs.append(f"{link} was stuck on message {pulse.task}")
        for server in links.all_servers:
            if self._check.is_unanswered(server):
                signs.append(f"{server} was stuck")
        return signs + self._stalled_schedulers()

    def _stalled_schedulers(self) -> list[str]:
        earlier_steps = self._steps
        self._steps = Counter(self.steps_here)
        for steps in self._engine.steps_elsewhere.values():
            self._steps.update(steps)
        if self._engine.is_promoting:
            return []
        signs = []
        for rank, ping in self._pings.items():
            servers = self._engine.links.servers
            has_work = any(ping.is_unanswered(each) or ping.answers.get(each) for each in servers)
            if has_work and self._steps[rank] == earlier_steps[rank]:
                scheduler = f"scheduler of DP {rank}" if len(self._pings) > 1 else "scheduler"
                signs.append(f"the {scheduler} and its workers made no progress")
        return signs

    def _question_failed(self, reason: str) -> None:
        if not self._engine.is_suspended:  # which hangs up on open questions
            self._on_error(reason)

    def _print_stacks(self, signs: list[str]) -> None:
        silent = [link for link in self._engine.links if f"{link} did not respond" in signs]
        others = [link for link in self._engine.links if link not in silent]
        printing = [_make_print_stacks(link, turn) for turn, link in enumerate(silent)]
        printing += [_log_stacks(link) for link in others]
        self._printers = [tasks.spawn(work) for work in printing]


async def _log_stacks(link: Link) -> None:
    with suppress(CommandError):
        logger.warning("stacks of %s:\n%s", link, await link.ask(operations.Stacks()))


async def _make_print_stacks(link: Link, turn: int) -> None:
    await asyncio.sleep(turn * _PRINTING_SECONDS)
    with suppress(ProcessLookupError):
        os.kill(link.pid, PRINT_STACKS)
