"""Gives a resumed request its earlier output, as if the scheduler had retracted it."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

SEED_METHOD = "recover_seed"

_announced: dict[str, list[int]] = {}
_with_grammar_behind: WeakSet[Any] = WeakSet()


def announce(rid: str, tokens: str) -> None:
    """The request is the next message. It has no field for this that a client could not set."""
    _announced[rid] = [int(token) for token in tokens.split()]


def admit(original: Callable[[Any, Any], None], scheduler: Any, request: Any) -> None:
    if tokens := _announced.pop(request.rid, None):
        request.output_ids.extend(tokens)
        for token in tokens:
            scheduler.batch_result_processor._maybe_update_reasoning_tokens(request, token)
        if request.return_logprob:
            _pad_logprobs(request, tokens)
        _with_grammar_behind.add(request)
    original(scheduler, request)


def enqueue(original: Callable[..., None], scheduler: Any, request: Any, **kwargs: Any) -> None:
    """By now its grammar is compiled."""
    _announced.pop(request.rid, None)  # if it was refused before `admit`
    if request in _with_grammar_behind:
        _with_grammar_behind.remove(request)
        try:
            for token in request.output_ids if request.grammar else ():
                request.grammar.accept_token(token)
        except ValueError:
            request.set_finish_with_abort("the grammar refuses the output so far")
    original(scheduler, request, **kwargs)


def _pad_logprobs(request: Any, tokens: list[int]) -> None:
    """The API server has the real ones, and the prompt's. These keep the positions in step."""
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
    scores.input_token_logprobs_val, scores.input_token_logprobs_idx = [], []
    scores.input_top_logprobs_val, scores.input_top_logprobs_idx = [], []
    scores.input_token_ids_logprobs_val, scores.input_token_ids_logprobs_idx = [], []
