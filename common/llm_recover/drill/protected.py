"""The drill's second half: the same command with recovery, killed in the middle of its answers."""

import time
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
from llm_recover.drill.report import Report
from llm_recover.drill.stock import Reference
from llm_recover.servers.background import BackgroundReplica, kill_engine
from llm_recover.servers.client import Answer
from llm_recover.servers.leftovers import Leftovers
from llm_recover.servers.progress import step
from llm_recover.system.units import format_bytes


@dataclass
class ProtectedDrill:
    command: DrillCommand
    reference: Reference
    directory: Path
    leftovers: Leftovers
    report: Report
    console: Console
    _devices: Sequence[str] = ()

    def run(self, kills: int) -> None:
        command, memory = self.command, measures.DeviceMemory(self.command.gpus)
        flags = options.as_words(command.flags)
        replica = BackgroundReplica(flags, command.words, command.environment, self.directory)
        with closing(replica):
            try:
                self._start(replica)
                for number in range(1, kills + 1):
                    self._kill(replica, number, kills)
                    if self.report.problems:  # the next kill would be minutes away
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
        with step(self.console, "Starting the protected engine") as activity:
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
        with step(self.console, "Waiting for it to be protected") as activity:
            return next(filter(self._is_protected, replica.statuses(activity)))

    def _is_protected(self, status: Status) -> bool:
        states = sorted(engine.state for engine in status.engines)
        lacks_snapshot = status.snapshot and status.snapshot.state != "ready"
        wanted = ["parked"] * self.command.options.shadows + ["serving"]
        return states == wanted and not lacks_snapshot

    def _kill(self, replica: BackgroundReplica, number: int, kills: int) -> None:
        client, report = self.command.client, self.report
        if number > 1:
            self._wait_for_protection(replica)
        with step(self.console, f"Kill {number} of {kills}") as activity:
            primary = replica.wait_for("serving", activity)
            answers, killed_at = self._ask_and_kill(primary)
            self._check(answers, f"across kill {number}")
            if killed_at is None:
                raise replica.failure(activity, "no answer got far enough for a kill")
            report.pause_seconds.append(max(a.longest_pause(after=killed_at) for a in answers))
            statuses = replica.statuses(activity)
            report.recoveries = next(s for s in statuses if len(s.recoveries) >= number).recoveries
            # Where an answer parted from stock's before the kill, the new engine went unchecked.
            self._check(ask_together(client, self.reference.questions), f"after kill {number}")
            status = next(statuses)
        resumed = measures.resumed_streams(client)
        if resumed == report.resumed_streams:
            report.problems.append(f"no stream was resumed after kill {number}")
        report.resumed_streams, report.recoveries = resumed, status.recoveries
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
            verdict = comparison.compare(answer, stock, report.tolerance or 0)
            report.compared_tokens += verdict.compared_tokens
            report.near_ties += verdict.near_tie
            if verdict.wrong:
                report.wrong_answers += 1
                report.problems.append(f"answer {number} {when} is wrong: {verdict.wrong}")

    def _check_recoveries(self, number: int) -> None:
        wanted, *unasked = self.report.recoveries[number - 1 :]
        paths = ["shadow"] if self.command.options.shadows else ["snapshot", "gms"]
        if wanted.path not in paths:
            self.report.problems.append(
                f"kill {number} was recovered by {wanted.path}, and not by {' or '.join(paths)}"
            )
        self.report.problems += [f"an engine failed unasked: {each.reason}" for each in unasked]
