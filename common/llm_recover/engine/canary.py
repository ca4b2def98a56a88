"""The proof that an engine computes what the first one did."""

import math

from msgspec import Struct

# The largest accepted difference in one log-probability. Engines may pick different kernels,
# and with them another order of summation.
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}

_TOKENS = 32
# Scored after the prompt, so that the decode path is proven too.
DECODED_TOKENS = 3


def canary_tokens(vocabulary_size: int, limit: int) -> list[int]:
    """Fixed token ids, `limit` at most. They avoid both ends, where special tokens live."""
    start, span = vocabulary_size // 8, max(vocabulary_size // 4, 1)
    return [start + (index * 7919) % span for index in range(min(_TOKENS, limit))]


class Canary(Struct, frozen=True):
    dtype: str
    logprobs: list[float]

    def mismatch(self, reference: "Canary") -> str | None:
        """Why this result does not reproduce `reference`, if it does not."""
        if not self.logprobs or not all(map(math.isfinite, self.logprobs)):
            return "its log-probabilities are missing or not finite"
        if (self.dtype, len(self.logprobs)) != (reference.dtype, len(reference.logprobs)):
            return "its dtype or number of scored tokens differs from the first engine's"
        error = max(abs(a - b) for a, b in zip(self.logprobs, reference.logprobs, strict=True))
        if error > TOLERANCES[self.dtype]:
            return (
                f"a log-probability is {error:.4g} away from the first engine's; "
                f"{self.dtype} allows {TOLERANCES[self.dtype]}"
            )
        return None
