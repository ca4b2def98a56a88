"""The drill's second half: the same command with recovery, killed in the middle of its answers."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from llm_recover import options
from llm_recover.contract.status import EngineStatus, Status
from llm_recover.drill import comparison, measures
from llm_recover.drill.command import DrillCommand
from llm_recover.drill.questions import ask_together
from llm_recover.drill.report import DrillReport
from llm_recover.drill.stock import Reference
from llm_recover.servers.activities import announced
from llm_recover.servers.background import BackgroundReplica, kill_engine
from llm_recover.servers.client import Answer
from llm_recover.servers.leftovers import Leftovers
from llm_recover.system.units import format_bytes


@dataclass
class ProtectedDrill:
    command: DrillCommand
    reference: Reference
    directory: Path
    leftovers: Leftovers
    report: DrillReport
    console: Console
    _devices: Sequence[str] = ()

    def run(self, kills: int) -> None:
        command = self.command
        memory = measures.DeviceMemory(command.gpus)
        flags = options.as_words(command.flags)
        replica = BackgroundReplica(flags, command.words, command.environment, self.directory)
        with closing(replica):
            try:
                self._start(replica)
                for number in range(1, kills + 1):
                    self._kill(replica, number, kills)
                    if self.report.problems:  # it has failed, and another shadow takes minutes
                        break
            finally:
                self.leftovers.note_files()
        left = self.leftovers.sweep()
        for device, size in memory.not_reclaimed(self._devices).items():
            left.append(f"{format_bytes(size)} on {device}")
        self.report.left_behind = left
        self.report.problems += [f"left behind: {thing}" for thing in left]

    def _start(self, replica: BackgroundReplica) -> None:
        report = self.report
        with announced(self.console, "Starting the protected engine") as activity:
            replica.wait_for("serving", activity)
        # The first shadow is only now importing its engine, and so holds nothing yet.
        without_shadows = measures.DeviceMemory(self.command.gpus)
        self._devices = next(replica.statuses(activity)).devices
        status = self._wait_for_protection(replica)
        if shadows := [engine for engine in status.engines if engine.state == "parked"]:
            report.shadow_host_bytes = measures.host_bytes(shadows[0])
            if grown := without_shadows.grown(status.devices):
                report.shadow_device_bytes = max(grown.values()) // len(shadows)
        if report.stock_kv_tokens and (tokens := measures.kv_tokens(self.command)):
            report.kv_tokens_given_up = report.stock_kv_tokens - tokens
        report.loader_reason = status.loader_reason
        if status.canary_tolerance and self.reference.answers[0].tokens:
            report.tolerance = comparison.tolerance(status.canary_tolerance, self.reference.noise)

    def _wait_for_protection(self, replica: BackgroundReplica) -> Status:
        with announced(self.console, "Waiting for it to be protected") as activity:
            return next(filter(self._is_protected, replica.statuses(activity)))

    def _is_protected(self, status: Status) -> bool:
        if status.snapshot and status.snapshot.state != "ready":
            return False
        states = Counter(engine.state for engine in status.engines)
        return states == Counter(serving=1, parked=self.command.options.shadows)

    def _kill(self, replica: BackgroundReplica, number: int, kills: int) -> None:
        client = self.command.client
        report = self.report
        if number > 1:
            self._wait_for_protection(replica)
        with announced(self.console, f"Kill {number} of {kills}") as activity:
            primary = replica.wait_for("serving", activity)
            answers, killed_at = self._ask_and_kill(primary)
            self._check(answers, f"across kill {number}")
            if killed_at is None:
                raise replica.failure(activity, "no answer got far enough for a kill")
            pauses = [answer.longest_pause(after=killed_at) for answer in answers]
            report.pause_seconds.append(max(pauses))
            statuses = replica.statuses(activity)
            recovered = next(status for status in statuses if len(status.recoveries) >= number)
            report.recoveries = recovered.recoveries
            # Ask again: an answer with a near tie before the kill says nothing of the new engine.
            self._check(ask_together(client, self.reference.questions), f"after kill {number}")
            status = next(statuses)
        resumed = measures.resumed_streams(client)
        if resumed == report.resumed_streams:
            report.problems.append(f"no stream was resumed after kill {number}")
        report.resumed_streams = resumed
        report.recoveries = status.recoveries
        self._check_recoveries(number)

    def _ask_and_kill(self, primary: EngineStatus) -> tuple[list[Answer], float | None]:
        killed_at = None

        def kill() -> None:
            nonlocal killed_at
            killed_at = time.perf_counter()
            kill_engine(primary)

        self.leftovers.note_files()
        answers = ask_together(self.command.client, self.reference.questions, midway=kill)
        return answers, killed_at

    def _check(self, answers: Sequence[Answer], when: str) -> None:
        report = self.report
        pairs = zip(answers, self.reference.answers, strict=True)
        for number, (answer, stock) in enumerate(pairs, start=1):
            report.requests += 1
            if answer.error:
                report.failed_requests += 1
                report.problems.append(f"request {number} {when} failed: {answer.error}")
                continue
            compared = comparison.compare(answer, stock, report.tolerance or 0)
            report.compared_tokens += compared.compared_tokens
            if compared.near_tie:
                report.near_ties += 1
            if compared.wrong:
                report.wrong_answers += 1
                report.problems.append(f"answer {number} {when} is wrong: {compared.wrong}")

    def _check_recoveries(self, number: int) -> None:
        """Each kill must have caused one recovery, by the best rung that the options allow."""
        after_kill, *unasked = self.report.recoveries[number - 1 :]
        paths = ["shadow"] if self.command.options.shadows else ["snapshot", "gms"]
        if after_kill.path not in paths:
            self.report.problems.append(
                f"kill {number} was recovered by {after_kill.path}, and not by {' or '.join(paths)}"
            )
        self.report.problems += [f"an engine failed unasked: {each.reason}" for each in unasked]
