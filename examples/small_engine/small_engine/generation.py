"""From a prompt to its tokens."""

import random
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass

import torch
from msgspec import Struct

from small_engine.scheduler import Scheduler


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int
    end_tokens: frozenset[int]
    alternatives: int  # how many of the likeliest tokens to report beside each chosen one
    is_streamed: bool = False


class OutputToken(Struct, array_like=True):
    id: int
    logprob: float
    alternatives: dict[int, float]
    finish_reason: str | None


Generate = Callable[[Job], AsyncGenerator[OutputToken, None]]


async def generate(
    scheduler: Scheduler, job: Job, so_far: Sequence[OutputToken] = ()
) -> AsyncGenerator[OutputToken, None]:
    """The tokens that follow the prompt and the output `so_far`."""
    tokens = job.prompt + [token.id for token in so_far]
    async with scheduler.slots.take(tokens) as slot:
        for count in range(len(so_far) + 1, job.max_tokens + 1):
            logprobs = await scheduler.predict(slot, tokens)
            chosen = _choose(logprobs, job, count)
            tokens.append(chosen)
            likeliest = logprobs.topk(job.alternatives)
            others = dict(zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True))
            reason = _finish_reason(chosen, job, count)
            yield OutputToken(chosen, logprobs[chosen].item(), others, reason)
            if reason:
                return


def _choose(logprobs: torch.Tensor, job: Job, count: int) -> int:
    if not job.temperature:
        return int(logprobs.argmax())
    # Each draw depends on the seed and its place alone, so there is no state to lose.
    draw = random.Random(f"{job.seed} {count}")
    weights = ((logprobs - logprobs.max()).double() / job.temperature).exp()
    return draw.choices(range(len(weights)), weights.tolist())[0]


def _finish_reason(token: int, job: Job, count: int) -> str | None:
    if token in job.end_tokens:
        return "stop"
    return "length" if count == job.max_tokens else None
