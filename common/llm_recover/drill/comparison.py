"""Whether an answer is the stock engine's. No I/O.

A GPU's rounding depends on the batch, so two greedy answers may diverge where two tokens were
almost equally likely. Such a near tie is no error, and nothing after it can be compared. Before it,
each token's log-probability must be close to stock's too, which shows a wrong weight long before
it changes a token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm_recover.servers.client import Answer, Token

# The canary's tolerance is for one score of a request that runs alone. Here requests share a batch,
# and a near tie is judged by the difference of two scores.
_CANARY_FACTOR = 2
# A few answers are unlikely to show the stock engine's largest difference.
_NOISE_FACTOR = 3


@dataclass(frozen=True)
class Comparison:
    compared_tokens: int
    near_tie: bool = False
    wrong: str | None = None  # why the answer is wrong, if it is


def noise(first: Sequence[Answer], second: Sequence[Answer]) -> float:
    """The largest difference in log-probability between two runs of the stock engine."""
    differences: list[float] = []
    for one, other in zip(first, second, strict=True):
        differences += _differences(one, other)
    return max(differences, default=0)


def tolerance(canary_tolerance: float, stock_noise: float) -> float:
    return _CANARY_FACTOR * canary_tolerance + _NOISE_FACTOR * stock_noise


def compare(found: Answer, stock: Answer, allowed: float) -> Comparison:
    if len(found.tokens) != len(stock.tokens):
        return Comparison(0, wrong=f"it has {len(found.tokens)} tokens, not {len(stock.tokens)}")
    for index, (token, expected) in enumerate(zip(found.tokens, stock.tokens, strict=True)):
        if token.text != expected.text:
            if _lead(expected, token) <= allowed:
                return Comparison(index, near_tie=True)
            wrong = f"token {index + 1} is {token.text!r}, where stock has {expected.text!r}"
            return Comparison(index, wrong=f"{wrong} and no near tie")
        if not abs(token.logprob - expected.logprob) <= allowed:  # so that NaN is wrong too
            scores = f"{token.logprob:.4f}, where stock has {expected.logprob:.4f}"
            return Comparison(index, wrong=f"token {index + 1} has the log-probability {scores}")
    if found.text != stock.text:
        return Comparison(0, wrong=f"its text is {found.text!r}, where stock has {stock.text!r}")
    return Comparison(len(found.tokens or found.pieces))


def _lead(chosen: Token, other: Token) -> float:
    """By how much the engine that chose one token preferred it to the other."""
    return chosen.logprob - chosen.best.get(other.text, float("-inf"))


def _differences(one: Answer, other: Answer) -> Iterator[float]:
    """For each token, up to the first that the answers do not share."""
    for token, counterpart in zip(one.tokens, other.tokens, strict=False):
        if token.text != counterpart.text:
            if counterpart.text in token.best:
                yield _lead(token, counterpart)
            return
        yield abs(token.logprob - counterpart.logprob)
