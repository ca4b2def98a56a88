"""Scores the canary on one data-parallel rank."""

from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM

from llm_recover.contract.canary import DECODED_TOKENS, Canary, canary_tokens, of_pooled
from llm_recover.engine.server import speech
from llm_recover.errors import UsageError

_NAME = "llm-recover-canary"
_POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


async def score(llm: AsyncLLM, rank: int) -> Canary:
    model = llm.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    tokens = canary_tokens(model.get_vocab_size(), model.max_model_len - DECODED_TOKENS)
    if model.runner_type == "pooling":
        return of_pooled(dtype, await _pool(llm, tokens, rank))
    return Canary(dtype, await _decode(llm, tokens, rank))


async def _decode(llm: AsyncLLM, tokens: list[int], rank: int) -> list[float]:
    """Fixed tokens through the prefill path, then a forced one through the decode path."""
    params = SamplingParams(
        temperature=0,
        max_tokens=DECODED_TOKENS,
        ignore_eos=True,
        allowed_token_ids=tokens[:1],
        logprobs=0,
        prompt_logprobs=0,
        skip_reading_prefix_cache=True,
        detokenize=False,
    )
    outputs = llm.generate(_prompt_of(llm, tokens), params, _NAME, data_parallel_rank=rank)
    result = [output async for output in outputs][-1]
    decoded = result.outputs[0]
    assert result.prompt_logprobs is not None
    assert decoded.logprobs is not None
    scores = []
    assert result.prompt_token_ids is not None  # an encoder-decoder's has one more in front
    scored_tokens = [*result.prompt_token_ids[1:], *decoded.token_ids]
    positions = [*result.prompt_logprobs[1:], *decoded.logprobs]
    for token, position in zip(scored_tokens, positions, strict=True):
        assert position is not None  # only the prompt's first has no score
        scores.append(position[token].logprob)
    return scores


def _prompt_of(llm: AsyncLLM, tokens: list[int]) -> Any:
    if not llm.model_config.is_encoder_decoder:
        return tokens_input(tokens)
    sound = {"audio": (speech.samples(), speech.SAMPLE_RATE)}
    return {
        "encoder_prompt": {"prompt": "", "multi_modal_data": sound},
        "decoder_prompt": {"prompt_token_ids": tokens},
    }


async def _pool(llm: AsyncLLM, tokens: list[int], rank: int) -> list[float]:
    """Without the activation, which would squeeze a wrong score towards the right one."""
    supported = await llm.get_supported_tasks()
    task = next((task for task in _POOLING_TASKS if task in supported), None)
    if task is None:
        raise UsageError(f"recovery has no canary for the task {' or '.join(supported)}")
    params = PoolingParams(task=task, use_activation=False, skip_reading_prefix_cache=True)
    outputs = await llm.add_request(_NAME, tokens_input(tokens), params, data_parallel_rank=rank)
    result = await outputs.get()
    values: list[float] = result.outputs.data.flatten().tolist()
    return values
