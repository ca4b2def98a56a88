"""Puts each generation of a request in its journal, and gives a resumed one its earlier output.

`streamed` and `unstreamed` keep the output. `core` seeds the scheduler with it.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from vllm import PoolingParams, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector, RequestState

from llm_recover.engine.server import tickets
from llm_recover.resume.journal import Journal, current_journal
from vllm_recover.connectors import repeats
from vllm_recover.core import SEED_KEY
from vllm_recover.server import cache_keys, data_parallel, prompts, unloaded_lora
from vllm_recover.server.streamed import Stream
from vllm_recover.server.unstreamed import Whole

_adding: ContextVar[Stream | Whole | None] = ContextVar("adding", default=None)
_llm: ContextVar[AsyncLLM] = ContextVar("llm")


async def add_request(
    original: Callable[..., Awaitable[RequestOutputCollector]],
    llm: AsyncLLM,
    request_id: str,
    prompt: object,
    params: SamplingParams | PoolingParams,
    *args: object,
    **kwargs: object,
) -> RequestOutputCollector | Stream:
    journal = current_journal.get()
    generation = _open_generation(journal, llm, params) if journal else None
    token = _adding.set(generation)
    _llm.set(llm)
    try:
        live = await original(llm, request_id, prompt, params, *args, **kwargs)
    finally:
        _adding.reset(token)
    if isinstance(generation, Stream):
        generation.live = live
        return generation
    return live


def _open_generation(
    journal: Journal, llm: AsyncLLM, params: SamplingParams | PoolingParams
) -> Stream | Whole | None:
    if llm.vllm_config.aux_output_config.enable_return_routed_experts:
        journal.give_up("its answer has the routed experts")
    elif params.output_kind is RequestOutputKind.DELTA:
        return Stream(journal)
    elif params.output_kind is RequestOutputKind.FINAL_ONLY and isinstance(params, SamplingParams):
        return Whole(journal)
    else:
        journal.give_up("it is not one run of tokens, as with a beam search")
    return None


def keep_identity(
    original: Callable[[EngineCoreRequest], None], request: EngineCoreRequest
) -> None:
    """vLLM is about to make an internal id of the request's, which clients then abort it by."""
    if generation := _adding.get():
        track = generation.track
        request.request_id = track.first_name(request.request_id)
        if request.lora_request:
            unloaded_lora.note_use(track.journal, request.lora_request)
        prompts.keep(track, request)
    original(request)


def register_choice(
    original: Callable[..., None],
    processor: OutputProcessor,
    request: EngineCoreRequest,
    *args: object,
    **kwargs: object,
) -> None:
    """Called for each of a request's `n` choices, before it goes to the engine core."""
    original(processor, request, *args, **kwargs)
    tickets.name_request(request.request_id)
    repeats.forget_remote_blocks(request)
    state: RequestState = processor.request_states[request.request_id]
    generation = _adding.get()
    if isinstance(generation, Stream):
        generation.state = state
        if generation.has_finished(state.request_index):
            processor._finish_request(state)
            request.abort_immediately = True
            return
    if generation:
        data_parallel.keep_rank(_llm.get(), generation.track.journal, request, state)
    tokens = generation.catch_up(state) if generation else []
    cache_keys.add_salt(request, state, has_output=bool(tokens))
    if tokens:
        seed = {SEED_KEY: " ".join(map(str, tokens))}
        request.trace_headers = {**(request.trace_headers or {}), **seed}
