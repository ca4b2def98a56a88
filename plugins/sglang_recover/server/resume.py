"""Records and replays a request's output in SGLang's API server.

The scheduler's part is in `rank.seeds`.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

from sglang.srt.managers.io_struct import (
    BatchTokenizedGenerateReqInput,
    GenerateReqInput,
    RpcReqInput,
    TokenizedGenerateReqInput,
)

from llm_recover.resume.journal import Journal, Track, current_journal, paced
from sglang_recover.rank_calls import RankCalls
from sglang_recover.server import prompts, sessions
from sglang_recover.server.outputs import Output, OutputSoFar, OutputStep

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


def dispatch(
    original: Callable[[TokenizerManager, object], object],
    manager: TokenizerManager,
    message: object,
) -> object:
    journal = current_journal.get()
    requests = message.batch if isinstance(message, BatchTokenizedGenerateReqInput) else [message]
    for request in requests:
        sessions.notice(request)
        if journal and isinstance(request, TokenizedGenerateReqInput) and request.stream:
            seed = _prepare(journal, manager, request)
            if seed is not None:
                original(manager, seed)
    return original(manager, message)


def _prepare(
    journal: Journal, manager: TokenizerManager, request: TokenizedGenerateReqInput
) -> RpcReqInput | None:
    """Opens the request's track. Returns its earlier output, for the scheduler, if it has any."""
    if _needs_more_than_tokens(request):
        journal.give_up("it needs more than its tokens to go on")
        return None
    track = journal.open_track(OutputStep)
    journal.named_tracks[request.rid] = track
    prompts.keep(track, manager, request)
    if track.past and track.past[-1].is_last:
        # Nothing is left to do, but only an answer from the scheduler clears a request's state.
        request.sampling_params = copy.copy(request.sampling_params)
        request.sampling_params.max_new_tokens = 0
    elif tokens := " ".join(str(token) for step in track.past for token in step.tokens):
        parameters = {"rid": request.rid, "tokens": tokens}
        return RpcReqInput(method=RankCalls.recover_seed.__name__, parameters=parameters)
    return None


def _needs_more_than_tokens(request: TokenizedGenerateReqInput) -> bool:
    return bool(
        request.input_embeds is not None  # SGLang itself starts these anew after a retraction
        or request.session_params
        or request.return_hidden_states
        or request.return_sampling_mask
        or (request.sampling_params.beam_width or 1) > 1
    )


def stream_outputs(
    original: Callable[..., AsyncGenerator[Output, None]],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    **kwargs: object,
) -> AsyncIterator[Output]:
    live = original(manager, obj=obj, **kwargs)
    journal = current_journal.get()
    if journal and (track := journal.named_tracks.pop(obj.rid, None)):
        so_far = OutputSoFar(obj.rid, manager.incremental_streaming_output)
        return _past_then_live(track, so_far, live)
    return live


async def _past_then_live(
    track: Track[OutputStep], so_far: OutputSoFar, live: AsyncGenerator[Output, None]
) -> AsyncIterator[Output]:
    async with aclosing(live):
        if track.past and track.past[-1].is_last:
            async for _ in live:
                pass
        async for step in paced(track.past):
            yield so_far.replay(step)
        async for output in live:
            step = so_far.step_to(output)
            finish_reason = output["meta_info"]["finish_reason"]
            if finish_reason and finish_reason.get("type") == "abort":
                track.journal.give_up("it was aborted")
            track.add(step, step.is_last)
            yield so_far.take(step)
