"""Records and replays the output of a generation that is streamed."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from llm_recover.resume.journal import Journal, paced
from sglang_recover.server.outputs import Output, OutputSoFar, OutputStep


class Stream:
    def __init__(self, journal: Journal, rid: str, incremental: bool) -> None:
        self.track = journal.open_track(OutputStep)
        self._so_far = OutputSoFar(rid, incremental)

    @property
    def has_finished(self) -> bool:
        return bool(self.track.past and self.track.past[-1].is_last)

    @property
    def first_dp_rank(self) -> int | None:
        return self.track.past[0].changed.get("dp_rank")

    async def outputs(self, live: AsyncGenerator[Output, None]) -> AsyncIterator[Output]:
        """First the past, then the engine's."""
        async with aclosing(live):
            if self.has_finished:
                async for _ in live:
                    pass
            async for step in paced(self.track.past):
                yield self._so_far.replay(step)
            async for output in live:
                step = self._so_far.step_to(output)
                finish_reason = output["meta_info"]["finish_reason"]
                if finish_reason and finish_reason.get("type") == "abort":
                    self.track.journal.give_up("it was aborted")
                self.track.add(step, step.is_last)
                yield self._so_far.take(step)
