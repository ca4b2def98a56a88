"""Prints how many of eight requests a real scheduler runs at once, in a pool that just fits."""

import sys
from pathlib import Path

from harness.sglang_rig import in_child
from llm_recover.contract.kv import KvVerdict
from tests.kv.sglang.setups import SETUPS

REQUESTS, PROMPT_TOKENS, STEPS = 8, 8, 16


def take_steps(rig, count):
    left = iter(range(count, -1, -1))
    rig.serve(lambda: next(left))


def send_all(rig, output_tokens, length, ignore_eos=False):
    """As after a failover, the first is running when the others come."""
    for number in range(REQUESTS):
        prompt, output = [10 + number] * PROMPT_TOKENS, [30] * output_tokens
        rig.send(f"{number} of {length}", prompt, output, length, None, ignore_eos=ignore_eos)
        if number == 0:
            take_steps(rig, 2)


def finish_all(rig):
    rig.serve(lambda: not rig.scheduler.is_fully_idle())


def print_running(rig, name):
    take_steps(rig, STEPS)
    print(f"{name}: {len(rig.scheduler.running_batch.reqs)}")


def with_fixed_lengths(rig):
    rig.keeper.take_over(0, KvVerdict.EMPTY)
    send_all(rig, 60, 61)  # only to fill the cache, so that all come up for one prefill
    finish_all(rig)
    send_all(rig, 60, 100, ignore_eos=True)
    print_running(rig, "resumed, of a fixed length")


def with_open_ends(rig):
    rig.keeper.take_over(0, KvVerdict.EMPTY)
    send_all(rig, 60, 300)
    print_running(rig, "resumed")
    finish_all(rig)
    send_all(rig, 0, 299)
    print_running(rig, "new")


parked = SETUPS["overlap"](Path(sys.argv[1]))
sys.exit(in_child(with_fixed_lengths, parked) or in_child(with_open_ends, parked))
