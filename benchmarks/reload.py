"""The longest pause in 16 streams at a reload, against that at a failover.

Runs on the CPU. Exits with status 1 if the target is missed. Run nothing else meanwhile.
"""

import argparse
import functools
import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.measures.timing import say
from harness import engines, reloads
from harness.checkpoints import write_llama
from harness.engines import Protected
from llm_recover.servers.client import Answer

TOKENS = 800
MAX_EXCESS_SECONDS = 0.1
# A pause includes the prefill of the tokens that fill no block, which has 128 in vLLM on a CPU.
# With the streams spread evenly over a block, there are as many of those at every moment.
_STAGGER_TOKENS = 128 // reloads.STREAMS


class Pause(NamedTuple):
    seconds: float
    pieces_before: int  # the next engine replays these, so the pause grows with them


def longest_pause(replica: Protected, change: Callable[[], object], **asking: object) -> Pause:
    """Among the streams that spanned the change of engine, and at that moment."""
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)

    def change_and_recover() -> float:
        change()
        recovery = replica.wait_for_recovery(earlier + 1)
        say(f"recovered in {recovery.seconds:.3f} s, with {recovery.kept_tokens} tokens kept")
        return recovery.ended_at - time.time() + time.perf_counter()

    changed_at, by_client = reloads.under_streams(
        replica, TOKENS, change_and_recover, stagger=_STAGGER_TOKENS, **asking
    )
    answers = [answer for each in reloads.without_refusals(by_client) for answer in each]
    reloads.texts_of(answers)
    return max(
        Pause(end - begin, pieces)
        for answer in answers
        for pieces, (begin, end) in enumerate(itertools.pairwise(answer.times), start=1)
        if begin < changed_at < end
    )


def pause_at_failover(replica: Protected, pieces: int, **identity: str) -> Pause:
    """The primary is killed when a stream has that many pieces."""
    is_due = threading.Event()

    def on_piece(answer: Answer) -> None:
        if len(answer.pieces) >= pieces:
            is_due.set()

    def kill() -> None:
        if not is_due.wait(replica.timeout):
            raise TimeoutError(f"no stream came to {pieces} pieces")
        replica.kill_primary()

    return longest_pause(replica, kill, on_piece=on_piece, **identity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    kind = engines.ENGINES[arguments.engine]
    flags = *kind.cpu_flags, kind.batch_flag, str(reloads.STREAMS)
    flags += ("--max-total-tokens", "16384") if kind is engines.SGLANG else ()
    at_failovers = []
    at_reloads = []
    with tempfile.TemporaryDirectory() as name:
        write_llama(model := Path(name) / "model", context=4096)
        with Protected(kind, Path(name), *flags, model=model, via=kind.supervisor) as replica:
            identity = {"key": engines.API_KEY, "name": engines.NAME}
            for number in range(1, arguments.rounds + 1):
                new = {"key": f"key-{number}", "name": f"name-{number}"}
                changes = "--api-key", new["key"], "--served-model-name", new["name"]
                context = kind.context_flag, 1024 + 256 * number
                reload = functools.partial(
                    replica.reload, "--", *replica.command, *changes, *context
                )
                at_reload = longest_pause(replica, reload, **identity)
                identity = new
                at_failover = pause_at_failover(replica, at_reload.pieces_before, **identity)
                say(f"reload: {at_reload}; failover: {at_failover}")
                at_reloads.append(at_reload.seconds)
                at_failovers.append(at_failover.seconds)
    excess = median(at_reloads) - median(at_failovers)
    print(f"A failover: {median(at_failovers) * 1e3:.0f} ms; a reload: {excess * 1e3:+.0f} ms")
    if excess > MAX_EXCESS_SECONDS:
        sys.exit(f"MISSED: {MAX_EXCESS_SECONDS * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
