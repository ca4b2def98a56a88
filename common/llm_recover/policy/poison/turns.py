"""In which order an engine gets the suspects, and for how long."""

import math
from collections.abc import Collection

from llm_recover.policy.poison.suspicion import STRIKES_OF_A_SUSPECT, Record, Run

# Everybody waits for the turns, so more suspects than this share them.
MAX_TURNS = 32
# A turn leaves its requests time to reach the point at which the last engine failed.
_TURN_FACTOR = 1.5
_TURN_SLACK_SECONDS = 1
_MAX_MISSED_TURNS = 3


def next_group(suspects: Collection[Record], turns_taken: int) -> list[Record]:
    """The likeliest cause goes first and alone. The others share the remaining turns."""
    likeliest_first = sorted(suspects, key=_likelihood, reverse=True)
    if turns_taken == 0:
        return likeliest_first[:1]
    turns_left = max(MAX_TURNS - turns_taken, 1)
    return likeliest_first[: math.ceil(len(suspects) / turns_left)]


def longest_turn(group: Collection[Record]) -> float:
    longest_run = max(record.last_run_seconds for record in group)
    return _TURN_FACTOR * longest_run + _TURN_SLACK_SECONDS


def has_passed_early(run: Run) -> bool:
    """Progress proves nothing for a request that has made some before failure after failure."""
    return run.has_progressed and run.record.strikes < STRIKES_OF_A_SUSPECT


def may_repeat_turn(record: Record) -> bool:
    """An impatient client must not hold everybody up each time that it tries again."""
    return record.missed_turns < _MAX_MISSED_TURNS


def _likelihood(record: Record) -> tuple[bool, float]:
    """The newest goes before its equals: the engine bore the others until it came."""
    return record.last_run_outputs == 0, record.arrived_at
