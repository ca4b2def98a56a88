"""Records and replays a request's output in SGLang's API server. `seeds` seeds the scheduler."""

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from sglang.srt.managers.io_struct import (
    BatchTokenizedGenerateReqInput,
    RpcReqInput,
    TokenizedGenerateReqInput,
)

from llm_recover.resume.journal import Journal, Track, current_journal, paced
from sglang_recover.seeds import SEED_METHOD
from sglang_recover.server import prompts, sessions
from sglang_recover.server.answer import Answer, Output, Step


def dispatch(original: Callable[[Any, Any], Any], manager: Any, message: Any) -> Any:
    journal = current_journal.get()
    is_batch = isinstance(message, BatchTokenizedGenerateReqInput)
    for request in message.batch if is_batch else [message]:
        sessions.notice(request)
        if journal and isinstance(request, TokenizedGenerateReqInput) and request.stream:
            for seed in _prepare(journal, manager, request):
                original(manager, seed)
    return original(manager, message)


def _prepare(journal: Journal, manager: Any, request: Any) -> list[RpcReqInput]:
    """Returns what the scheduler must hear before the request."""
    if _needs_more_than_tokens(request):
        journal.give_up("it needs more than its tokens to go on")
        return []
    track = journal.named_tracks[request.rid] = journal.open_track(Step)
    prompts.keep(track, manager, request)
    if track.past and track.past[-1].is_last:
        # Nothing is left to do, but only an answer from the scheduler clears a request's state.
        request.sampling_params = copy.copy(request.sampling_params)
        request.sampling_params.max_new_tokens = 0
    elif tokens := " ".join(str(token) for step in track.past for token in step.tokens):
        return [RpcReqInput(method=SEED_METHOD, parameters={"rid": request.rid, "tokens": tokens})]
    return []


def _needs_more_than_tokens(request: Any) -> bool:
    return bool(
        request.input_embeds is not None  # SGLang itself starts these anew after a retraction
        or request.session_params
        or request.return_hidden_states
        or request.return_sampling_mask
        or (request.sampling_params.beam_width or 1) > 1
    )


def stream_outputs(
    original: Callable[..., AsyncGenerator[Output, None]], manager: Any, obj: Any, **kwargs: Any
) -> AsyncIterator[Output]:
    live = original(manager, obj=obj, **kwargs)
    journal = current_journal.get()
    if journal and (track := journal.named_tracks.pop(obj.rid, None)):
        return _past_then_live(track, Answer(obj.rid, manager.incremental_streaming_output), live)
    return live


async def _past_then_live(
    track: Track[Step], answer: Answer, live: AsyncGenerator[Output, None]
) -> AsyncIterator[Output]:
    async with aclosing(live):
        if track.past and track.past[-1].is_last:
            async for _ in live:
                pass
        async for step in paced(track.past):
            yield answer.replay(step)
        async for output in live:
            step = answer.step_to(output)
            if (output["meta_info"]["finish_reason"] or {}).get("type") == "abort":
                track.journal.give_up("it was aborted")
            track.add(step, step.is_last)
            yield answer.take(step)
