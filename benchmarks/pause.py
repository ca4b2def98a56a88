"""The pause in a stream whose engine is killed, against the promotion and the stream's prefill.

The KV cache is not kept, so the whole stream is prefilled again; `kept_kv` has the other case.
Runs on the CPU. Exits with status 1 if the target is missed. Run nothing else meanwhile.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.measures.timing import say, settle
from harness import engines
from harness.engines import Protected
from llm_recover.servers.background import kill_engine
from llm_recover.servers.client import Answer, CompletionClient

PROMPT_TOKENS = 10
TOKENS_BEFORE_KILL = 8
TOKENS = 16
MAX_EXCESS_SECONDS = 0.1


def uncached_prompt(length: int) -> list[int]:
    return [random.randrange(1000, 9000) for _ in range(length)]


def prefill_seconds(replica: Protected) -> float:
    """For as many tokens as the stream will have at the kill."""
    settle()
    request = replica.request(uncached_prompt(PROMPT_TOKENS + TOKENS_BEFORE_KILL), 1)
    began = time.perf_counter()
    replica.http.post("/v1/completions", json=request).raise_for_status()
    return time.perf_counter() - began


def pause_seconds(replica: Protected) -> float:
    primary = replica.wait_for("serving")

    def kill_midway(answer: Answer) -> None:
        if len(answer.pieces) == TOKENS_BEFORE_KILL:
            kill_engine(primary)

    request = replica.request(uncached_prompt(PROMPT_TOKENS), TOKENS)
    answer = CompletionClient(replica.port, engines.API_KEY).stream(request, kill_midway)
    assert answer.finish_reason == "length", answer.error
    return answer.longest_pause()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    parser.add_argument("--kills", type=int, default=5)
    arguments = parser.parse_args()
    kind = engines.ENGINES[arguments.engine]
    flags = *kind.cpu_flags, "--no-recover-keep-kv"
    pauses = []
    excesses = []
    with (
        tempfile.TemporaryDirectory() as name,
        Protected(kind, Path(name), *flags, via=kind.supervisor) as replica,
    ):
        for number in range(1, arguments.kills + 1):
            replica.wait_for("parked")
            prefill = median(prefill_seconds(replica) for _ in range(3))
            pause = pause_seconds(replica)
            promotion = replica.wait_for_recovery(number).seconds
            pauses.append(pause)
            excesses.append(pause - promotion - prefill)
            say(f"pause {pause:.3f} s, promotion {promotion:.3f} s, prefill {prefill:.3f} s")
    for title, seconds in [("The pause", pauses), ("Beyond promotion and prefill", excesses)]:
        print(f"{title}: median {median(seconds) * 1e3:.0f} ms, worst {max(seconds) * 1e3:.0f} ms")
    if max(excesses) > MAX_EXCESS_SECONDS:
        sys.exit(f"MISSED: {MAX_EXCESS_SECONDS * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
