"""Records and replays the output of a request that is streamed."""

from typing import cast

from msgspec import Struct
from vllm import CompletionOutput, RequestOutput
from vllm.outputs import WeightVersionSpan
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import RequestOutputCollector, RequestState

from llm_recover.resume.journal import Journal, paced
from vllm_recover.server.logprobs import (
    Position,
    pack_logprobs,
    unpack_position,
    unpack_prompt_logprobs,
)

# How far vLLM looks back to complete a character in a log-probability's token.
_CONTEXT_TOKENS = 4


class _Choice(Struct, array_like=True, omit_defaults=True):
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Position] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[tuple[str, int, int]] | None = None


class _Step(Struct, array_like=True, omit_defaults=True):
    choices: list[_Choice]
    cached_tokens: tuple[int | None, int | None] | None = None  # in the first step
    prompt_logprobs: list[Position] | None = None
    finished: bool = False


class Stream:
    """Stands in for a request's `RequestOutputCollector`: first the past, then the engine."""

    # Both are set while the request is added.
    live: RequestOutputCollector
    state: RequestState

    def __init__(self, journal: Journal) -> None:
        track = journal.open_track(_Step)
        self.track = track
        self._replay = paced(track.past)
        self._steps_to_replay = len(track.past)
        self._cached_tokens = track.past[0].cached_tokens if track.past else None

    def has_finished(self, index: int) -> bool:
        past = self._past_of(index)
        return bool(past and past[-1].finish_reason)

    def catch_up(self, state: RequestState) -> list[int]:
        """Returns the choice's earlier output.

        The detokenizer sees that too, so that half a character or stop string is held back again.
        """
        past = self._past_of(state.request_index)
        tokens = [token for choice in past for token in choice.token_ids]
        if not tokens:
            return []
        detokenizer = cast(BaseIncrementalDetokenizer, state.detokenizer)
        detokenizer.update(tokens, False)
        detokenizer._last_output_text_offset = sum(len(choice.text) for choice in past)
        state.sent_tokens_offset = len(tokens)
        assert state.logprobs_processor is not None
        scores: LogprobsProcessor = state.logprobs_processor
        if scores.logprobs is not None:
            positions = [position for choice in past for position in choice.logprobs or []]
            scores.logprobs.extend(list(map(unpack_position, positions[-_CONTEXT_TOKENS:])))
        if scores.prompt_logprobs is not None:
            scores.prompt_logprobs = []
        return tokens

    @property
    def request_id(self) -> str:
        return str(self.live.request_id)

    def close(self) -> None:
        self.live.close()

    def get_nowait(self) -> RequestOutput | None:
        if self._steps_to_replay:
            return None
        output = self.live.get_nowait()
        return None if output is None else self._record(cast(RequestOutput, output))

    async def get(self) -> RequestOutput:
        if not self._steps_to_replay:
            return self._record(cast(RequestOutput, await self.live.get()))
        self._steps_to_replay -= 1
        step = await anext(self._replay)
        state: RequestState = self.state
        output = RequestOutput(
            request_id=state.external_req_id,
            prompt=state.prompt,
            prompt_token_ids=state.prompt_token_ids or [0] * state.prompt_len,
            prompt_logprobs=unpack_prompt_logprobs(step.prompt_logprobs),
            outputs=[_unpack_choice(choice) for choice in step.choices],
            finished=step.finished,
            lora_request=state.lora_request,
        )
        _set_cached_tokens(output, self._cached_tokens or (0, 0))
        return output

    def _past_of(self, index: int) -> list[_Choice]:
        return [c for step in self.track.past for c in step.choices if c.index == index]

    def _record(self, output: RequestOutput) -> RequestOutput:
        extras: list[object] = [output.prompt_token_id_logprobs, output.kv_transfer_params]
        for choice in output.outputs:
            extras += [choice.sampling_mask, choice.routed_experts]
        if any(extra is not None for extra in extras):
            self.track.journal.give_up("it asks for more than text and log-probabilities")
        for choice in output.outputs:
            if choice.weight_versions:  # the seeded tokens came from the same weights
                choice.weight_versions[0].start = 0
        step = _Step([_pack_choice(choice) for choice in output.outputs], finished=output.finished)
        step.prompt_logprobs = pack_logprobs(output.prompt_logprobs)
        if self._cached_tokens is None:
            step.cached_tokens = (output.num_cached_tokens, output.num_cache_creation_tokens)
            self._cached_tokens = step.cached_tokens
        elif self.track.past:  # usage must not tell of the second prefill
            _set_cached_tokens(output, self._cached_tokens)
        self.track.add(step, output.finished)
        return output


def _set_cached_tokens(output: RequestOutput, counts: tuple[int | None, int | None]) -> None:
    output.num_cached_tokens = counts[0]
    output.num_cache_creation_tokens = counts[1]


def _pack_choice(choice: CompletionOutput) -> _Choice:
    spans = choice.weight_versions
    return _Choice(
        choice.index,
        choice.text,
        list(choice.token_ids),
        pack_logprobs(choice.logprobs),
        choice.finish_reason,
        choice.stop_reason,
        None if spans is None else [(span.version, span.start, span.end) for span in spans],
    )


def _unpack_choice(choice: _Choice) -> CompletionOutput:
    spans = choice.weight_versions
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        cumulative_logprob=None,  # no streamed event shows it
        logprobs=None if choice.logprobs is None else list(map(unpack_position, choice.logprobs)),
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        weight_versions=None if spans is None else [WeightVersionSpan(*span) for span in spans],
    )
