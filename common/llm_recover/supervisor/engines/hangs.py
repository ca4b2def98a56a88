"""Tells a hung engine from a busy or an idle one.

An engine hangs if for the whole timeout any of these holds:

- one of its processes is stopped, or its lifeline thread cannot answer;
- the API server's event loop does not come round;
- a process is stuck in one quick task, as a detokenizer may be;
- the scheduler has work or does not answer, and the model completes no step and no layer.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Protocol

from llm_recover.contract import control
from llm_recover.contract.signals import PRINT_STACKS
from llm_recover.supervisor.engines.link import CommandError, Link
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.system.processes import is_stopped

logger = logging.getLogger(__name__)

# Progress is seen up to one interval late, and so is its absence.
_INTERVAL_SECONDS = 0.4
# A round that took longer means that we were held up ourselves. The engine is not to blame.
_LONGEST_ROUND_SECONDS = 1.0
# A signalled process prints word by word into a pipe that all share, so they take turns.
_PRINTING_SECONDS = 0.03


class Watched(Protocol):
    links: list[Link]
    is_ready: bool
    is_promoting: bool
    tree: ProcessTree


class HangWatch:
    def __init__(self, engine: Watched, timeout: float, on_error: Callable[[str], None]) -> None:
        self._engine, self._timeout, self._on_error = engine, timeout, on_error
        # One of each in flight at most, so that they cannot pile up.
        self._probes: dict[Hashable, asyncio.Task[None]] = {}
        self._answers: dict[tuple[Link, control.Operation], control.Values] = {}
        self._steps = 0

    async def until_hung(self) -> str:
        lasted: dict[str, float] = {}
        looked_at, printed = time.monotonic(), False
        try:
            while True:
                await asyncio.sleep(_INTERVAL_SECONDS)
                if self._engine.is_ready:
                    signs = self._bad_signs()
                else:  # loading may keep a process from answering for any length of time
                    signs = await asyncio.to_thread(self._stopped_processes)
                previous, looked_at = looked_at, time.monotonic()
                elapsed = min(looked_at - previous, _LONGEST_ROUND_SECONDS)
                lasted = {sign: lasted.get(sign, 0) + elapsed for sign in signs}
                worst = max(lasted, key=lasted.__getitem__, default="")
                seconds = lasted.get(worst, 0)
                if seconds >= self._timeout:
                    if not printed:  # slow rounds have stepped over the moment for it
                        self._print_stacks(signs)
                        await asyncio.sleep(_INTERVAL_SECONDS)
                    return f"{worst} for {self._timeout:g} s"
                # A round early, so that it costs no recovery time.
                is_nearly_over = seconds > 0 and seconds + _INTERVAL_SECONDS >= self._timeout
                if is_nearly_over and not printed:
                    self._print_stacks(signs)
                printed = is_nearly_over
        finally:
            for probe in self._probes.values():
                probe.cancel()

    def _stopped_processes(self) -> list[str]:
        return [f"pid {pid} was stopped" for pid in self._engine.tree.members() if is_stopped(pid)]

    def _bad_signs(self) -> list[str]:
        engine = self._engine
        signs = [_silence(link) for link in engine.links if self._ask(link, "pulse")]
        pulses = {link: self._answers.get((link, "pulse"), {}) for link in engine.links}
        for link, pulse in pulses.items():
            if task := pulse.get("task"):
                signs.append(f"{link} was stuck on message {task // 2 + 1}")
        steps_before, self._steps = self._steps, sum(p.get("steps", 0) for p in pulses.values())
        for server in (link for link in engine.links if link.process == control.SERVER):
            if self._ask(server, "check"):
                signs.append(f"{server} was stuck")
            has_work = self._answers.get((server, "ping"), {}).get("has_work")
            waits = self._ask(server, "ping") or has_work
            if waits and steps_before == self._steps and not engine.is_promoting:
                signs.append("the scheduler and its workers made no progress")
        return signs

    def _ask(self, link: Link, operation: control.Operation) -> bool:
        """Returns whether the last such question is still unanswered. If not, asks again."""
        if (probe := self._probes.get((link, operation))) and not probe.done():
            return True
        self._probes[link, operation] = asyncio.create_task(self._probe(link, operation))
        return False

    async def _probe(self, link: Link, operation: control.Operation) -> None:
        try:
            self._answers[link, operation] = await link.call(operation)
        except CommandError as error:
            self._on_error(str(error))

    def _print_stacks(self, signs: list[str]) -> None:
        links = self._engine.links
        silent = [link for link in links if _silence(link) in signs]
        for turn, link in enumerate(silent):
            self._probes[link, "stacks"] = asyncio.create_task(_make_print_stacks(link, turn))
        for link in set(links) - set(silent):
            self._probes[link, "stacks"] = asyncio.create_task(_log_stacks(link))


async def _log_stacks(link: Link) -> None:
    with suppress(CommandError):
        logger.warning("stacks of %s:\n%s", link, (await link.call("stacks"))["text"])


async def _make_print_stacks(link: Link, turn: int) -> None:
    await asyncio.sleep(turn * _PRINTING_SECONDS)
    with suppress(ProcessLookupError):
        os.kill(link.pid, PRINT_STACKS)


def _silence(link: Link) -> str:
    return f"{link} did not respond"
