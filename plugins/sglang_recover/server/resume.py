"""Puts each generation of a request in its journal, and gives a resumed one its earlier output.

`streamed` and `unstreamed` keep the output. The scheduler's part is in `rank.seeds`.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers.io_struct import (
    BatchTokenizedEmbeddingReqInput,
    BatchTokenizedGenerateReqInput,
    GenerateReqInput,
    TokenizedEmbeddingReqInput,
    TokenizedGenerateReqInput,
)
from sglang.srt.runtime_context import get_parallel

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.engine.server import tickets
from llm_recover.resume.journal import Journal, current_journal
from sglang_recover import seed
from sglang_recover.server import canary, prompts, salts, sessions, unstreamed
from sglang_recover.server.disaggregation import role
from sglang_recover.server.outputs import Output
from sglang_recover.server.streamed import Stream
from sglang_recover.server.unstreamed import Whole

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager

# Resumed generations, by the ids that their first engines gave them and their clients know.
_by_first_id: WeakValueDictionary[str, ReqState] = WeakValueDictionary()


def dispatch(
    original: Callable[[TokenizerManager, object], object],
    manager: TokenizerManager,
    message: object,
) -> object:
    journal = current_journal.get()
    requests = [message]
    if isinstance(message, BatchTokenizedGenerateReqInput | BatchTokenizedEmbeddingReqInput):
        requests = message.batch
    for request in requests:
        sessions.notice(request)
        if isinstance(request, TokenizedGenerateReqInput | TokenizedEmbeddingReqInput):
            tickets.name_request(request.rid)
            if (rank := canary.wanted_rank.get()) is not None:
                request.routed_dp_rank = rank
        if isinstance(request, TokenizedGenerateReqInput):
            salts.isolate(request)
        if journal and isinstance(request, TokenizedGenerateReqInput):
            output = _prepare(journal, manager, request)
            role.begin(journal, request, output)
    return original(manager, message)


def _prepare(
    journal: Journal, manager: TokenizerManager, request: TokenizedGenerateReqInput
) -> list[int]:
    """Opens the request's track, and gives it its earlier output, which it returns."""
    state: ReqState = manager.rid_to_state[request.rid]
    generation = _open_generation(journal, manager, request, state)
    if generation is None:
        return []
    track = generation.track
    journal.generations[request.rid] = generation
    if (first_id := track.first_name(request.rid)) != request.rid:
        _by_first_id[first_id] = state
    prompts.keep(track, manager, request)
    salts.pass_on(track, request)
    if state.prompt_token_ids is not None:
        state.prompt_token_ids = list(request.input_ids)
    if isinstance(generation, Stream) and generation.has_finished:
        # Nothing is left to do, but only an answer from the scheduler clears a request's state.
        request.sampling_params = copy.copy(request.sampling_params)
        request.sampling_params.max_new_tokens = 0
        request.bootstrap_host = request.bootstrap_host and FAKE_BOOTSTRAP_HOST
        return []
    tokens = [token for step in track.past for token in step.tokens]
    if tokens:
        secret = lifeline.join(Role.SERVER).assignment.secret
        request.routing_key = seed.wrap(secret, tokens, request.routing_key)
        if get_parallel().num_dp_ranks > 1:
            request.routed_dp_rank = generation.first_dp_rank  # which has its KV
    return tokens


def _open_generation(
    journal: Journal, manager: TokenizerManager, request: TokenizedGenerateReqInput, state: ReqState
) -> Stream | Whole | None:
    if _needs_more_than_tokens(request):
        journal.give_up("it needs more than its tokens to go on")
    elif request.stream:
        return Stream(journal, request.rid, manager.incremental_streaming_output)
    elif unstreamed.has_other_outputs(state.obj):
        journal.give_up("it asks for more than text and log-probabilities")
    elif request.sampling_params.max_new_tokens != 0:  # as in the prefill that `n` choices share
        unstreamed.report_often(request)
        return Whole(journal, request.rid, state)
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
    if journal is None:
        return live
    live = role.outputs(journal, obj.rid, live)
    generation: Stream | Whole | None = journal.generations.pop(obj.rid, None)
    return generation.outputs(live) if generation else live


def abort_request(
    original: Callable[[TokenizerManager, str, bool], None],
    manager: TokenizerManager,
    rid: str = "",
    abort_all: bool = False,
) -> None:
    state = _by_first_id.get(rid)
    if state and not state.finished and rid not in manager.rid_to_state:
        rid = state.obj.rid
    original(manager, rid, abort_all)
