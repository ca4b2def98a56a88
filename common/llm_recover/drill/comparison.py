"""Whether an answer is the stock engine's. No I/O.

A GPU rounds otherwise in another batch, so two greedy answers may part where two tokens were
almost equally likely. That is no error, and nothing behind that place can be compared. Before it,
each token's log-probability must be close to stock's too, which shows a wrong weight long before
it changes a token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm_recover.servers.client import Answer, Token

# The canary is scored alone. Here there is a batch, and a lead is made of two scores.
_CANARY_FACTOR = 2
# Few answers show less than all of the noise.
_NOISE_FACTOR = 3


@dataclass(frozen=True)
class Verdict:
    compared_tokens: int
    near_tie: bool = False
    wrong: str | None = None


def noise(first: Sequence[Answer], second: Sequence[Answer]) -> float:
    """How far two runs of the stock engine are apart."""
    pairs = zip(first, second, strict=True)
    return max((error for pair in pairs for error in _errors(*pair)), default=0)


def tolerance(canary_tolerance: float, stock_noise: float) -> float:
    return _CANARY_FACTOR * canary_tolerance + _NOISE_FACTOR * stock_noise


def compare(found: Answer, stock: Answer, allowed: float) -> Verdict:
    if len(found.tokens) != len(stock.tokens):
        return Verdict(0, wrong=f"it has {len(found.tokens)} tokens, not {len(stock.tokens)}")
    for index, (token, expected) in enumerate(zip(found.tokens, stock.tokens, strict=True)):
        if token.text != expected.text:
            if _lead(expected, token) <= allowed:
                return Verdict(index, near_tie=True)
            wrong = f"token {index + 1} is {token.text!r}, where stock has {expected.text!r}"
            return Verdict(index, wrong=f"{wrong} and no near tie")
        if not abs(token.logprob - expected.logprob) <= allowed:  # so that NaN is wrong too
            scores = f"{token.logprob:.4f}, where stock has {expected.logprob:.4f}"
            return Verdict(index, wrong=f"token {index + 1} has the log-probability {scores}")
    if found.text != stock.text:
        return Verdict(0, wrong=f"its text is {found.text!r}, where stock has {stock.text!r}")
    return Verdict(len(found.tokens or found.pieces))


def _lead(chosen: Token, other: Token) -> float:
    """By how much the engine that chose one token preferred it to the other."""
    return chosen.logprob - chosen.best.get(other.text, float("-inf"))


def _errors(one: Answer, other: Answer) -> Iterator[float]:
    for token, twin in zip(one.tokens, other.tokens, strict=False):
        if token.text != twin.text:
            if twin.text in token.best:
                yield _lead(token, twin)
            return
        yield abs(token.logprob - twin.logprob)
