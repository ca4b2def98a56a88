"""Gives a resumed request its earlier output, as if the scheduler had retracted it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from sglang_recover import seed
from sglang_recover.rank import readmission, roles

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

_seeded: WeakSet[Req] = WeakSet()  # until their grammars have seen that output


def sow(scheduler: Scheduler, request: Req, secret: str) -> None:
    tokens, request.routing_key = seed.unwrap(secret, request.routing_key)
    if tokens:
        request.output_ids.extend(tokens)
        for token in tokens:
            scheduler.batch_result_processor._maybe_update_reasoning_tokens(request, token)
        if request.return_logprob:
            _pad_logprobs(request, tokens)
        _seeded.add(request)
        if not roles.is_decoding():  # that role has another queue, and no prefills
            readmission.expect(request)


def enqueue(
    original: Callable[..., None], scheduler: Scheduler, request: Req, **kwargs: object
) -> None:
    """Only now is the request's grammar compiled, so that it can catch up with the output."""
    if request in _seeded:
        _seeded.remove(request)
        if request.grammar:
            _advance_grammar(request)
        if roles.is_decoding():
            roles.enqueue_resumed(scheduler, request)
            return
    original(scheduler, request, **kwargs)


def _advance_grammar(request: Req) -> None:
    try:
        for token in request.output_ids:
            request.grammar.accept_token(token)
    except ValueError:
        request.set_finish_with_abort("the grammar refuses the output so far")


def _pad_logprobs(request: Req, tokens: list[int]) -> None:
    """Placeholders that keep the positions in step. The API server replays the real values."""
    request.logprob_start_len = -1
    scores = request.logprob
    scores.output_token_logprobs_val += [0.0] * len(tokens)
    scores.output_token_logprobs_idx += tokens
    if scores.top_logprobs_num:
        scores.output_top_logprobs_val += [[] for _ in tokens]
        scores.output_top_logprobs_idx += [[] for _ in tokens]
    if scores.token_ids_logprob is not None:
        scores.output_token_ids_logprobs_val += [[] for _ in tokens]
        scores.output_token_ids_logprobs_idx += [[] for _ in tokens]
    scores.input_token_logprobs_val = []
    scores.input_token_logprobs_idx = []
    scores.input_top_logprobs_val = []
    scores.input_top_logprobs_idx = []
    scores.input_token_ids_logprobs_val = []
    scores.input_token_ids_logprobs_idx = []
