"""The proof that an engine computes what the first one did."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

# The largest accepted difference in one log-probability. Engines may pick different kernels,
# and with them another order of summation.
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}

# Kernels that sum with atomics differ from run to run. So the first engine scores this often, and
# its spread widens the tolerance: by more than once, since so few runs do not show all of it.
SCORINGS = 5
_SPREAD_FACTOR = 2

_TOKENS = 32
# Scored after the prompt, so that the decode path is proven too.
DECODED_TOKENS = 3

_FEWEST_IN_EMBEDDING = 16
_POOLED_VALUES = 256


def canary_tokens(vocabulary_size: int, limit: int) -> list[int]:
    """Fixed token ids, `limit` at most. They avoid both ends, where special tokens live."""
    start = vocabulary_size // 8
    span = max(vocabulary_size // 4, 1)
    return [start + (index * 7919) % span for index in range(min(_TOKENS, limit))]


class Canary(Struct, frozen=True):
    dtype: str
    logprobs: list[float]
    spread: float = 0  # the most that one log-probability differed between an engine's own runs

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype] + _SPREAD_FACTOR * self.spread

    def mismatch(self, reference: "Canary") -> str | None:
        """Why this result does not reproduce `reference`, if it does not."""
        if not self.logprobs or not all(map(math.isfinite, self.logprobs)):
            return "its log-probabilities are missing or not finite"
        if (self.dtype, len(self.logprobs)) != (reference.dtype, len(reference.logprobs)):
            return "its dtype or number of scored tokens differs from the first engine's"
        error = max(abs(a - b) for a, b in zip(self.logprobs, reference.logprobs, strict=True))
        if error > reference.tolerance:
            return (
                f"a log-probability is {error:.4g} away from the first engine's; "
                f"{self.dtype} and its own spread allow {reference.tolerance:.4g}"
            )
        return None


def joined(by_rank: Sequence[Canary]) -> Canary:
    """Each data-parallel rank is then compared with the same rank of the first engine."""
    return Canary(by_rank[0].dtype, [score for rank in by_rank for score in rank.logprobs])


def of_pooled(dtype: str, output: Sequence[float]) -> Canary:
    """For a model that gives an embedding or scores, and no log-probabilities.

    An embedding is scaled until its values are about 1, which is what the tolerances are for.
    """
    scale = 1.0
    if len(output) >= _FEWEST_IN_EMBEDDING:
        scale = math.sqrt(statistics.fmean(value * value for value in output)) or 1
    return Canary(dtype, [value / scale for value in output[:_POOLED_VALUES]])


def summarise(runs: Sequence[Canary]) -> Canary:
    """The medians of one engine's runs, so that a rare outlier decides nothing."""
    for run in runs:
        if not all(map(math.isfinite, run.logprobs)):
            return run
    by_token = list(zip(*(run.logprobs for run in runs), strict=True))
    spread = max((max(scores) - min(scores) for scores in by_token), default=0)
    return Canary(runs[0].dtype, [statistics.median(scores) for scores in by_token], spread)
