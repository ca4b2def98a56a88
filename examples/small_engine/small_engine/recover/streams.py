"""Lets an answer go on where the failed engine left it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from llm_recover.resume.journal import Journal, current_journal, paced
from small_engine.generation import Job, OutputToken, generate
from small_engine.scheduler import Scheduler


async def generate_resumably(scheduler: Scheduler, job: Job) -> AsyncGenerator[OutputToken, None]:
    """The route sees all tokens from the first, and cannot tell the recorded ones from the new."""
    journal = current_journal.get() or Journal(b"")  # none comes with a warm-up request
    track = journal.open_track(OutputToken, job.is_streamed)
    async for token in paced(track.past):
        yield token
        if token.finish_reason:
            return
    async with aclosing(generate(scheduler, job, so_far=track.past)) as tokens:
        async for token in tokens:
            track.add(token, is_last=token.finish_reason is not None)
            yield token
