"""From tokens to the choices of OpenAI's API. The same tokens always give the same choices."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec import Struct

from small_engine.generation import OutputToken
from small_engine.models import Tokenizer

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class Choice(Struct):
    text: str
    logprobs: Logprobs | None
    finish_reason: str | None
    index: int = 0


async def choices_of(
    tokens: AsyncGenerator[OutputToken, None], tokenizer: Tokenizer, with_logprobs: bool
) -> AsyncGenerator[Choice, None]:
    """One for each token."""
    output: list[int] = []
    sent_characters = 0
    async with aclosing(tokens):
        async for token in tokens:
            if token.finish_reason != "stop":
                output.append(token.id)
            text = tokenizer.decode(output)
            if not token.finish_reason:
                text = text.rstrip(_PART_OF_A_CHARACTER)
            logprobs = _logprobs(token, tokenizer) if with_logprobs else None
            yield Choice(text[sent_characters:], logprobs, token.finish_reason)
            sent_characters = max(sent_characters, len(text))


def joined(pieces: Sequence[Choice]) -> Choice:
    scored = [piece.logprobs for piece in pieces if piece.logprobs]
    logprobs = Logprobs(
        [token for part in scored for token in part.tokens],
        [logprob for part in scored for logprob in part.token_logprobs],
        [top for part in scored for top in part.top_logprobs],
    )
    text = "".join(piece.text for piece in pieces)
    return Choice(text, logprobs if scored else None, pieces[-1].finish_reason)


def _logprobs(token: OutputToken, tokenizer: Tokenizer) -> Logprobs:
    top = {tokenizer.decode([other]): logprob for other, logprob in token.alternatives.items()}
    return Logprobs([tokenizer.decode([token.id])], [token.logprob], [top])
