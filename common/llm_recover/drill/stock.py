"""The drill's first half: what the engine answers without us, and how long its restart takes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from llm_recover.contract.http import LIVENESS_ROUTE, SWITCHED_OFF
from llm_recover.drill import comparison, measures
from llm_recover.drill.command import DrillCommand
from llm_recover.drill.questions import Question, ask_together, write_questions
from llm_recover.drill.report import DrillReport
from llm_recover.servers.activities import announced
from llm_recover.servers.background import Background
from llm_recover.servers.client import Answer, RequestError
from llm_recover.servers.leftovers import Leftovers


@dataclass(frozen=True)
class Reference:
    """What the protected half asks, and what it compares its answers with."""

    questions: Sequence[Question]
    answers: Sequence[Answer]
    noise: float


@dataclass(frozen=True)
class StockDrill:
    command: DrillCommand
    log: Path
    leftovers: Leftovers
    report: DrillReport
    console: Console

    def run(self) -> Reference:
        client = self.command.client
        memory = measures.DeviceMemory(self.command.gpus)
        with self._server("Starting the stock engine") as server:
            self.report.stock_kv_tokens = measures.kv_tokens(self.command)
            with announced(self.console, "Asking the stock engine") as activity:
                questions = write_questions(client, self.report.stock_kv_tokens)
                together = ask_together(client, questions)
                _require_answered(together, server, activity)
            self.report.long_prompt_tokens = together[-1].prompt_tokens
            self.report.long_prompt_first_token_seconds = together[-1].first_token_seconds
            gpus = memory.taken(self.command.gpus)
            killed_at = time.perf_counter()
        memory.not_reclaimed(gpus)  # waits, or the next start would find too little free memory
        with self._server("Restarting the stock engine after a kill") as server:
            with announced(self.console, "Asking it one question at a time") as activity:
                alone = [client.stream(question) for question in questions]
                _require_answered(alone, server, activity)
            self.report.restart_seconds = alone[0].times[0] - killed_at
        memory.not_reclaimed(gpus)
        return Reference(questions, together, comparison.noise(together, alone))

    @contextmanager
    def _server(self, activity: str) -> Iterator[Background]:
        """A stock server that is ready. Leaving the context kills it."""
        command = self.command
        with closing(Background(command.words, command.stock_environment, self.log)) as server:
            try:
                with announced(self.console, activity) as name:
                    self._wait_until_ready(server, name)
                yield server
            finally:
                self.leftovers.note_files()
        self.leftovers.sweep()  # not reported: what a stock engine leaves is not our fault

    def _wait_until_ready(self, server: Background, activity: str) -> None:
        client = self.command.client
        # An engine may listen before it has warmed up, and say so only at /health.
        route = "/health" if "/health" in self.command.service.readiness_routes else "/v1/models"
        for _ in server.polls(activity, self.command.options.start_timeout):
            with suppress(RequestError):
                client.get(route)
                break
        with suppress(RequestError):
            if client.get(LIVENESS_ROUTE) != SWITCHED_OFF:  # so it is our gateway that answers
                raise server.failure(activity, "the command turns recovery on by itself")


def _require_answered(answers: list[Answer], server: Background, activity: str) -> None:
    for answer in answers:
        if answer.error or not answer.pieces:
            raise server.failure(activity, answer.error or "it said nothing")
