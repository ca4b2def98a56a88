"""The drill's first half: what the engine answers without us, and how long its restart takes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from llm_recover.drill import comparison, measures
from llm_recover.drill.command import DrillCommand
from llm_recover.drill.questions import Question, ask_together, write_questions
from llm_recover.drill.report import Report
from llm_recover.servers.background import Background
from llm_recover.servers.client import Answer, RequestError
from llm_recover.servers.leftovers import Leftovers
from llm_recover.servers.progress import step


@dataclass(frozen=True)
class Reference:
    questions: Sequence[Question]
    answers: Sequence[Answer]
    noise: float


@dataclass(frozen=True)
class StockDrill:
    command: DrillCommand
    log: Path
    leftovers: Leftovers
    report: Report
    console: Console

    def run(self) -> Reference:
        client, memory = self.command.client, measures.DeviceMemory(self.command.gpus)
        with self._server("Starting the stock engine") as server:
            self.report.stock_kv_tokens = measures.kv_tokens(self.command)
            with step(self.console, "Asking the stock engine") as activity:
                questions = write_questions(client)
                together = _complete(ask_together(client, questions), server, activity)
            gpus = memory.taken(self.command.gpus)
            killed_at = time.perf_counter()
        memory.not_reclaimed(gpus)  # the next start would find too little
        with self._server("Restarting the stock engine after a kill") as server:
            with step(self.console, "Asking it one question at a time") as activity:
                alone = _complete(list(map(client.stream, questions)), server, activity)
            self.report.restart_seconds = alone[0].times[0] - killed_at
        memory.not_reclaimed(gpus)
        return Reference(questions, together, comparison.noise(together, alone))

    @contextmanager
    def _server(self, activity: str) -> Iterator[Background]:
        """One that is ready. Leaving the context kills it."""
        command = self.command
        with closing(Background(command.words, command.stock_environment, self.log)) as server:
            try:
                with step(self.console, activity) as name:
                    self._wait_until_ready(server, name)
                yield server
            finally:
                self.leftovers.note_files()
        self.leftovers.sweep()  # what a killed stock engine leaves is no finding

    def _wait_until_ready(self, server: Background, activity: str) -> None:
        client = self.command.client
        # An engine may listen before it has warmed up, and say so only at /health.
        route = "/health" if "/health" in self.command.service.readiness_routes else "/v1/models"
        for _ in server.polls(activity, self.command.options.start_timeout):
            with suppress(RequestError):
                client.get(route)
                break
        with suppress(RequestError):
            client.get("/recover/live")
            raise server.failure(activity, "the command turns recovery on by itself")


def _complete(answers: list[Answer], server: Background, activity: str) -> list[Answer]:
    for answer in answers:
        if answer.error or not answer.pieces:
            raise server.failure(activity, answer.error or "it said nothing")
    return answers
