"""vLLM's log-probabilities, in a form for the journal."""

from collections.abc import Iterable

from vllm.logprobs import Logprob

Position = list[tuple[int, float, int | None, str | None]] | None


def pack_logprobs(positions: Iterable[dict[int, Logprob] | None] | None) -> list[Position] | None:
    if positions is None:
        return None
    return [None if p is None else _pack_position(p) for p in positions]


def _pack_position(scores: dict[int, Logprob]) -> Position:
    return [(token, s.logprob, s.rank, s.decoded_token) for token, s in scores.items()]


def unpack_prompt_logprobs(
    positions: list[Position] | None,
) -> list[dict[int, Logprob] | None] | None:
    """The prompt's first position has none."""
    if positions is None:
        return None
    return [None if position is None else unpack_position(position) for position in positions]


def unpack_position(position: Position) -> dict[int, Logprob]:
    return {token: Logprob(score, rank, text) for token, score, rank, text in position or []}
