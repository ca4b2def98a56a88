"""Poisson load from `vllm bench serve`. SGLang's client does not say when a request began."""

import json
import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from benchmarks.measures.setup import Setup
from harness.engines import API_KEY, NAME
from harness.servers import BIN, Server

_TIMEOUT_SECONDS = 7200


@dataclass(frozen=True)
class Workload:
    input_tokens: int
    output_tokens: int
    burst: int  # requests at once, to find a replica's capacity
    seconds: float

    @property
    def seconds_before_kill(self) -> float:
        return self.seconds / 4


@dataclass(frozen=True)
class Request:
    sent: float  # seconds after the kill
    ttft: float  # seconds to its first token
    itl: float  # mean seconds between its tokens
    failed: bool


class Load(Server):
    """Sends `rate` requests a second for the workload's time, or with no rate its burst at once."""

    def __init__(self, setup: Setup, url: str, workload: Workload, rate: float | None) -> None:
        self._workload = workload
        directory = setup.new_directory("load")
        command = [BIN / "vllm", "bench", "serve", "--base-url", url, "--model", NAME]
        command += ["--tokenizer", setup.model, "--dataset-name", "random", "--ignore-eos"]
        command += ["--random-input-len", workload.input_tokens, "--temperature", 0]
        command += ["--random-output-len", workload.output_tokens, "--disable-tqdm"]
        command += ["--ready-check-timeout-sec", 0]  # the check would put a prompt in the cache
        command += ["--save-result", "--save-detailed", "--result-filename", directory / "result"]
        if rate is None:
            command += ["--request-rate", "inf", "--num-prompts", workload.burst]
            command += ["--seed", workload.burst]
        else:
            command += ["--request-rate", rate, "--num-prompts", round(rate * workload.seconds)]
            command += ["--seed", 0]  # the same arrivals in every run
        env = setup.environment(OPENAI_API_KEY=API_KEY, PYTHONUNBUFFERED=1)
        super().__init__(command, directory, env)

    def wait_until_time_to_kill(self) -> None:
        self.wait_until(lambda: "Starting main benchmark run" in self.log, 600, 0.1)
        time.sleep(self._workload.seconds_before_kill)

    def result(self) -> dict[str, Any]:
        """The client's own report, once it has ended."""
        status = self.process.wait(_TIMEOUT_SECONDS)
        assert status == 0, self.log[-4000:]
        return json.loads((self.directory / "result").read_text())

    def requests(self, killed_at: float) -> list[Request]:
        """`killed_at` is by `time.perf_counter`, which the client uses too."""
        result = self.result()
        columns = (result[key] for key in ("start_times", "ttfts", "itls", "output_lens", "errors"))
        return [
            Request(
                sent=round(began - killed_at, 3),
                ttft=round(ttft, 4),
                itl=round(fmean(gaps or [0]), 4),
                failed=bool(error) or tokens < self._workload.output_tokens,
            )
            for began, ttft, gaps, tokens, error in zip(*columns, strict=True)
        ]


def capacity(setup: Setup, workload: Workload) -> float:
    """Requests a second that one stock engine completes while it has a queue."""
    with setup.stock() as stock:
        stock.wait_until_up()
        with Load(setup, stock.url, workload, rate=None) as load:
            result = load.result()
    assert not result["failed"], result["errors"]
    return result["request_throughput"]
