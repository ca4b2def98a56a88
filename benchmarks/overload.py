"""Overload with every core busy, and a kill in the middle, must cause no other failover.

Exits with status 1 if it does, or if a request fails.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from harness import engines
from harness.engines import Protected

CLIENTS = 16  # twice what the engine runs at once
PROMPT_TOKENS = 400
OUTPUT_TOKENS = 4


def keep_asking(replica: Protected, seed: int, until: float) -> list[float]:
    """Returns how long each request took. No prompt is in the prefix cache."""
    chance = random.Random(seed)
    seconds = []
    while (began := time.monotonic()) < until:
        prompt = [chance.randrange(1000, 9000) for _ in range(PROMPT_TOKENS)]
        request = replica.request(prompt, OUTPUT_TOKENS)
        replica.http.post("/v1/completions", json=request, timeout=3600).raise_for_status()
        seconds.append(time.monotonic() - began)
    return seconds


def overload(replica: Protected, seconds: float) -> list[float]:
    """Returns how long each request took."""
    spin = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        until = time.monotonic() + seconds
        clients = [pool.submit(keep_asking, replica, seed, until) for seed in range(CLIENTS)]
        time.sleep(seconds / 2)
        replica.kill_primary()  # its successor gets the whole backlog at once
        return [taken for client in clients for taken in client.result()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--hang-timeout", default="10")
    arguments = parser.parse_args()
    kind = engines.ENGINES[arguments.engine]
    flags = *kind.cpu_flags, "--recover-hang-timeout", arguments.hang_timeout
    with (
        tempfile.TemporaryDirectory() as name,
        Protected(kind, Path(name), *flags, via=kind.supervisor) as replica,
    ):
        replica.wait_for("parked")
        seconds = overload(replica, 60 * arguments.minutes)
        failures = [line for line in replica.log.splitlines() if line.startswith("[recover] ERROR")]
    print(f"{len(seconds)} requests, none failed; the slowest took {max(seconds):.0f} s.")
    print(f"Other failures, with a hang timeout of {arguments.hang_timeout} s: {failures[1:]}")
    if len(failures) != 1:  # the kill is one
        sys.exit(1)


if __name__ == "__main__":
    main()
