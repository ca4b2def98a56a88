"""Poisson load from `vllm bench serve`. SGLang's client does not say when a request began."""

import json
import time
from dataclasses import dataclass
from statistics import fmean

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
    def calm_seconds(self):
        """Before the kill."""
        return self.seconds / 4


class Load(Server):
    def __init__(self, setup, url, workload, rate, count=None):
        directory = setup.new_directory("load")
        command = [BIN / "vllm", "bench", "serve", "--base-url", url, "--model", NAME]
        command += ["--tokenizer", setup.model, "--dataset-name", "random", "--ignore-eos"]
        command += ["--random-input-len", workload.input_tokens, "--temperature", 0]
        command += ["--random-output-len", workload.output_tokens, "--request-rate", rate]
        command += ["--num-prompts", count or round(rate * workload.seconds), "--disable-tqdm"]
        command += ["--seed", count or 0, "--ready-check-timeout-sec", 0]  # no prompt is cached
        command += ["--save-result", "--save-detailed", "--result-filename", directory / "result"]
        env = setup.environment(OPENAI_API_KEY=API_KEY, PYTHONUNBUFFERED=1)
        super().__init__(command, directory, env)

    def run_for(self, seconds):
        self.wait_until(lambda: "Starting main benchmark run" in self.log, 600, 0.1)
        time.sleep(seconds)

    def result(self):
        assert self.process.wait(_TIMEOUT_SECONDS) == 0, self.log[-4000:]
        return json.loads((self.directory / "result").read_text())

    def requests(self, zero, workload):
        """Times count from `zero`, which is of `perf_counter`, as the client's are."""
        result = self.result()
        columns = (result[key] for key in ("start_times", "ttfts", "itls", "output_lens", "errors"))
        return [
            {
                "sent": round(began - zero, 3),
                "ttft": round(ttft, 4),
                "itl": round(fmean(gaps or [0]), 4),
                "failed": bool(error) or tokens < workload.output_tokens,
            }
            for began, ttft, gaps, tokens, error in zip(*columns, strict=True)
        ]


def capacity(setup, workload):
    """Requests a second that one stock engine completes while it has a queue."""
    with setup.stock() as stock:
        url = stock.wait_until_up().url
        with Load(setup, url, workload, "inf", workload.burst) as load:
            result = load.result()
    assert not result["failed"], result["errors"]
    return result["request_throughput"]
