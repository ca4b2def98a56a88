"""Records and restores the output of a generation that is not streamed.

SGLang's routes get one output for it. After a resumption that has all tokens and their text, and
lacks only the earlier log-probabilities and the facts of the first prefill. The last step is not
recorded, and the next engine generates it again.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from msgspec import Struct

from llm_recover.resume.journal import Journal
from sglang_recover.server.outputs import Output

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import (
        BatchStrOutput,
        GenerateReqInput,
        TokenizedGenerateReqInput,
    )
    from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager

_TOKENS_BETWEEN_REPORTS = 4


class _Step(Struct, array_like=True, omit_defaults=True):
    tokens: list[int]
    logprobs: dict[str, list[Any]] = {}  # by their keys in `meta_info`, as is the next
    prefill: dict[str, Any] = {}  # in the first step


class Whole:
    def __init__(self, journal: Journal, rid: str, state: ReqState) -> None:
        self.track = journal.open_track(_Step, is_streamed=False)
        self._state: ReqState = state
        self._recorded = sum(len(step.tokens) for step in self.track.past)
        _wholes[rid] = self

    @property
    def first_dp_rank(self) -> int | None:
        return self.track.past[0].prefill.get("dp_rank")

    def record_news(self, dp_rank: int | None) -> None:
        state: ReqState = self._state
        count = len(state.output_ids)
        if state.finished or count <= self._recorded or not self.track.journal.resumable:
            return
        if state.customized_info_accumulated or state.input_top_logprobs_weights is not None:
            self.track.journal.give_up("its model reports more than tokens")
            return
        step = _Step(state.output_ids[self._recorded :])
        for key, scores in _output_logprobs(state).items():
            if len(scores) == count:
                step.logprobs[key] = scores[self._recorded :]
            elif scores:
                self.track.journal.give_up("its log-probabilities are not one for each token")
        if not self._recorded:
            step.prefill = _prefill(state) | {"dp_rank": dp_rank}
        self._recorded = count
        self.track.add(step)

    async def outputs(self, live: AsyncGenerator[Output, None]) -> AsyncIterator[Output]:
        async with aclosing(live):
            async for output in live:
                self.track.finish()
                # One that is aborted while it waits has no output at all.
                if self.track.past and self._state.output_ids:
                    self._restore(output["meta_info"])
                yield output

    def _restore(self, meta: dict[str, Any]) -> None:
        past = self.track.past
        for key in past[0].logprobs:
            earlier = [score for step in past for score in step.logprobs[key]]
            meta[key] = earlier + meta[key][len(earlier) :]
        for key, value in past[0].prefill.items():
            if key in meta:
                meta[key] = value


# By request id. The journal holds each at first, and then the generator of its outputs.
_wholes: WeakValueDictionary[str, Whole] = WeakValueDictionary()


def has_other_outputs(request: GenerateReqInput) -> bool:
    """Whether it asks for more than `Whole` restores."""
    return bool(
        request.return_flat_raw_top_logprobs
        or request.return_flat_raw_output_top_logprobs
        or request.return_routed_experts
        or request.return_indexer_topk
        or request.return_entropy
    )


def report_often(request: TokenizedGenerateReqInput) -> None:
    """The scheduler would report every 50 tokens, so let it treat the request as a stream.

    A lower SGLANG_FORCE_STREAM_INTERVAL would change answers: only for a stream does the scheduler
    hold back the beginning of a stop string, and text that it has reported is never trimmed.
    """
    if request.sampling_params.stop_regex_strs:  # for these, not even a stream holds back
        return
    request.stream = True
    request.sampling_params = copy.copy(request.sampling_params)
    request.sampling_params.stream_interval = _TOKENS_BETWEEN_REPORTS


async def handle_batch_output(
    original: Callable[[TokenizerManager, BatchStrOutput], Awaitable[None]],
    manager: TokenizerManager,
    batch: BatchStrOutput,
) -> None:
    await original(manager, batch)
    if _wholes:
        for index, rid in enumerate(batch.rids):
            if whole := _wholes.get(rid):
                whole.record_news(batch.dp_ranks[index] if batch.dp_ranks else None)


def _output_logprobs(state: ReqState) -> dict[str, list[Any]]:
    return {
        "output_token_logprobs": state.output_token_logprobs,
        "output_top_logprobs": state.output_top_logprobs,
        "output_token_ids_logprobs": state.output_token_ids_logprobs,
    }


def _prefill(state: ReqState) -> dict[str, Any]:
    return {
        "input_token_logprobs": state.input_token_logprobs,
        "input_top_logprobs": state.input_top_logprobs,
        "input_token_ids_logprobs": state.input_token_ids_logprobs,
        "cached_tokens": state.request_stats.cached_tokens,
        "cached_tokens_details": state.request_stats.cached_tokens_details,
    }
