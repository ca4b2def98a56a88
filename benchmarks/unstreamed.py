"""The time of an answer that is not streamed and whose engine is killed, against an unbroken one.

Runs on the CPU. Exits with status 1 if the target is missed. Run nothing else meanwhile.
"""

import argparse
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

from benchmarks.measures.timing import say, settle
from benchmarks.pause import uncached_prompt
from harness import engines
from harness.engines import Protected
from llm_recover.servers.background import kill_engine

PROMPT_TOKENS = 10
TOKENS = 400
TOKENS_BEFORE_KILL = 350
MAX_RATIO = 1.2


def timed(replica: Protected, prompt: list[int], tokens: int) -> tuple[float, str]:
    began = time.perf_counter()
    text = replica.complete(prompt, tokens)["text"]
    return time.perf_counter() - began, text


def measure(replica: Protected, number: int) -> float:
    """The killed answer's time over the unbroken one's."""
    replica.wait_for("parked")
    settle()
    prompt = uncached_prompt(PROMPT_TOKENS)
    unbroken, expected = timed(replica, prompt, TOKENS)
    # A client cannot see how far such an answer is, so the kill goes by the clock.
    until_kill, _ = timed(replica, prompt, TOKENS_BEFORE_KILL)
    kill = threading.Timer(until_kill, kill_engine, [replica.wait_for("serving")])
    kill.start()
    killed, text = timed(replica, prompt, TOKENS)
    kill.cancel()
    if len(replica.status().recoveries) < number:
        sys.exit("the answer was over before the kill: the machine's speed is not steady")
    if text != expected:
        sys.exit("the answer differs from the unbroken one")
    ratio = killed / unbroken
    say(f"unbroken {unbroken:.2f} s, killed {killed:.2f} s: {ratio:.2f}")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    parser.add_argument("--kills", type=int, default=3)
    arguments = parser.parse_args()
    kind = engines.ENGINES[arguments.engine]
    with (
        tempfile.TemporaryDirectory() as name,
        Protected(kind, Path(name), *kind.cpu_flags, via=kind.supervisor) as replica,
    ):
        ratios = [measure(replica, number) for number in range(1, arguments.kills + 1)]
    print(f"Against the unbroken answer: median {median(ratios):.2f}, worst {max(ratios):.2f}")
    if max(ratios) > MAX_RATIO:
        sys.exit(f"MISSED: {MAX_RATIO}")


if __name__ == "__main__":
    main()
