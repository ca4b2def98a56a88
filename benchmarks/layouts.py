"""The pause in 4 streams when one rank is killed, in each layout and with a single rank.

Runs on the CPU, with tiny models. Exits with status 1 if a layout's pause is more than twice the
single rank's. Run nothing else meanwhile.
"""

import argparse
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.kept_kv.streams import client_of
from benchmarks.measures.timing import say, settle
from benchmarks.pause import uncached_prompt
from harness.engines import ENGINES, Protected
from harness.layouts import LAYOUTS, Layout
from llm_recover.servers.client import Answer

STREAMS = 4
PROMPT_TOKENS = 264
TOKENS = 120
TOKENS_BEFORE_KILL = 8
MAX_RATIO = 2


def pause_seconds(replica: Protected, layout: Layout, host: Protected | None = None) -> float:
    """The rank dies on the `host` of the replica that is given, if it has several."""
    replica.wait_for("parked")
    settle()
    victim = layout.kind.workers((host or replica).wait_for("serving").pids)[-1]
    killed_at = []

    def kill() -> None:
        killed_at.append(time.perf_counter())
        os.kill(victim, signal.SIGKILL)

    all_begun = threading.Barrier(STREAMS, kill, timeout=replica.timeout)

    def follow(prompt: list[int]) -> Answer:
        def wait_for_the_others(answer: Answer) -> None:
            if len(answer.pieces) == TOKENS_BEFORE_KILL:
                all_begun.wait()

        return client_of(replica).stream(replica.request(prompt, TOKENS), wait_for_the_others)

    with ThreadPoolExecutor(STREAMS) as pool:
        answers = list(pool.map(follow, [uncached_prompt(PROMPT_TOKENS) for _ in range(STREAMS)]))
    assert [answer.error for answer in answers] == [None] * STREAMS
    return max(answer.longest_pause(after=killed_at[0]) for answer in answers)


def measure(layout: Layout, kills: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        options = {"model": layout.write_model(Path(name, "model")), "env": layout.environment()}
        via = layout.kind.supervisor
        with Protected(layout.kind, Path(name), *layout.all_flags, via=via, **options) as replica:
            pauses = [pause_seconds(replica, layout) for _ in range(kills)]
            recoveries = [recovery.seconds for recovery in replica.status().recoveries]
    say(f"{layout}: pauses {_listed(pauses)}; recoveries {_listed(recoveries)}")
    return median(pauses)


def _listed(seconds: list[float]) -> str:
    return ", ".join(f"{each:.3f} s" for each in seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="vllm")
    parser.add_argument("--kills", type=int, default=3)
    arguments = parser.parse_args()
    kind = ENGINES[arguments.engine]
    single = measure(Layout(kind, "single", ""), arguments.kills)
    pauses = {each: measure(each, arguments.kills) for each in LAYOUTS if each.kind is kind}
    print(f"{kind.name}-single: {single:.2f} s")
    for layout, pause in pauses.items():
        print(f"{layout}: {pause:.2f} s, {pause / single:.1f} times that")
    if missed := [str(layout) for layout, pause in pauses.items() if pause > MAX_RATIO * single]:
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
