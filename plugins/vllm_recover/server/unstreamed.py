"""Records and restores the output of a request that is not streamed.

vLLM's routes get one output for such a request, which it makes of each choice's `RequestState`. So
nothing is replayed: the earlier tokens go into that state. A choice's last step is not recorded,
and the next engine generates it again.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct
from vllm import RequestOutput
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import RequestState

from llm_recover.resume.journal import Journal
from vllm_recover.server.logprobs import (
    Position,
    pack_logprobs,
    unpack_position,
    unpack_prompt_logprobs,
)

_CachedTokens = tuple[int, int]  # those that a prefill read from the cache, and wrote to it


class _Step(Struct, array_like=True, omit_defaults=True):
    index: int
    token_ids: list[int]
    logprobs: list[Position] | None = None
    cumulative_logprob: float | None = None
    cached_tokens: _CachedTokens | None = None  # in a choice's first step
    prompt_logprobs: list[Position] | None = None  # in the first step of all


class Whole:
    def __init__(self, journal: Journal) -> None:
        self.track = journal.open_track(_Step, is_streamed=False)
        past = self.track.past
        self._has_prompt_logprobs = bool(past)
        self._cached_tokens = {
            step.index: step.cached_tokens for step in past if step.cached_tokens
        }

    def catch_up(self, state: RequestState) -> list[int]:
        """Returns the choice's earlier output. From now on, its output is recorded."""
        _wholes[state] = self
        past = [step for step in self.track.past if step.index == state.request_index]
        if not past:
            return []
        tokens = [token for step in past for token in step.token_ids]
        assert state.detokenizer is not None
        state.detokenizer.update(tokens, False)
        scores = _scores_of(state)
        if scores.logprobs is not None:
            positions = [position for step in past for position in step.logprobs or []]
            scores.logprobs.extend(list(map(unpack_position, positions)))
            scores.cumulative_logprob = past[-1].cumulative_logprob
        return tokens

    def record(self, state: RequestState, tokens: list[int]) -> None:
        scores = _scores_of(state)
        if state.sampling_mask_chunks or scores.prompt_token_id_logprobs is not None:
            self.track.journal.give_up("it asks for more than text and log-probabilities")
            return
        step = _Step(state.request_index, tokens)
        if scores.logprobs is not None:
            step.logprobs = pack_logprobs(scores.logprobs[-len(tokens) :])
            step.cumulative_logprob = scores.cumulative_logprob
        if step.index not in self._cached_tokens:
            step.cached_tokens = self._first_prefill_of(state)
        if not self._has_prompt_logprobs:
            self._has_prompt_logprobs = True
            step.prompt_logprobs = pack_logprobs(scores.prompt_logprobs)
        self.track.add(step)

    def finish_choice(self, state: RequestState, output: RequestOutput | None) -> None:
        """Only the last choice to finish has an output, with those of all."""
        self._first_prefill_of(state)
        if output is None:
            return
        self.track.finish()
        if self.track.past:
            self._hide_second_prefill(output)

    def _first_prefill_of(self, state: RequestState) -> _CachedTokens:
        counts = (state.num_cached_tokens, state.num_cache_creation_tokens)
        return self._cached_tokens.setdefault(state.request_index, counts)

    def _hide_second_prefill(self, output: RequestOutput) -> None:
        # vLLM reports the choice with the fewest.
        read, written = min(self._cached_tokens.values(), key=lambda counts: counts[0])
        output.num_cached_tokens = read
        output.num_cache_creation_tokens = written
        if output.prompt_logprobs is not None:
            restored = output.prompt_logprobs[:0]  # a list, or vLLM's flat kind
            restored.extend(unpack_prompt_logprobs(self.track.past[0].prompt_logprobs) or [])
            output.prompt_logprobs = restored
        for choice in output.outputs:
            if choice.weight_versions:  # the seeded tokens came from the same weights
                choice.weight_versions[0].start = 0


_wholes: WeakKeyDictionary[RequestState, Whole] = WeakKeyDictionary()


def make_request_output(
    original: Callable[..., Any],
    state: RequestState,
    new_token_ids: list[int],
    pooling_output: object,
    finish_reason: object,
    *args: object,
    **kwargs: object,
) -> object:
    """Called for each step of each choice, once its state has taken that step in."""
    output = original(state, new_token_ids, pooling_output, finish_reason, *args, **kwargs)
    if whole := _wholes.get(state):
        if finish_reason is not None:
            whole.finish_choice(state, output)
        elif new_token_ids and whole.track.journal.resumable:
            whole.record(state, new_token_ids)
    return output


def _scores_of(state: RequestState) -> LogprobsProcessor:
    assert state.logprobs_processor is not None
    return state.logprobs_processor
