"""Scores the canary on one data-parallel rank."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput

from llm_recover.contract.canary import DECODED_TOKENS, Canary, canary_tokens, of_pooled
from llm_recover.engine.server import speech

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

# Where the current task's request must go. An embedding's has no such field until it is tokenized.
wanted_rank: ContextVar[int | None] = ContextVar("wanted_rank", default=None)


async def score(manager: TokenizerManager, rank: int | None) -> Canary:
    model = manager.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    tokens = canary_tokens(model.vocab_size, model.context_len - DECODED_TOKENS - 1)
    earlier = wanted_rank.set(rank)
    try:
        if hears_speech(manager):
            return Canary(dtype, await _transcribe(manager, tokens))
        if manager.is_generation:
            return Canary(dtype, await _decode(manager, tokens))
        return of_pooled(dtype, await _pool(manager, tokens))
    finally:
        wanted_rank.reset(earlier)


def hears_speech(manager: TokenizerManager) -> bool:
    return bool(manager.model_config.hf_config.model_type == speech.MODEL_TYPE)


async def _transcribe(manager: TokenizerManager, tokens: list[int]) -> list[float]:
    """SGLang chooses the prompt itself, so the fixed tokens are scored as the next ones."""
    request = GenerateReqInput(
        text="",
        audio_data=speech.data_url(),
        sampling_params={**_forcing(tokens[0]), "language": "en"},
        return_logprob=True,
        token_ids_logprob=tokens[1:],
        log_metrics=False,
    )
    results = [result async for result in manager.generate_request(request, None)]
    steps = results[-1]["meta_info"]["output_token_ids_logprobs"]
    return [logprob for step in steps for logprob, *_ in step]


def _forcing(token: int) -> dict[str, object]:
    return {
        "temperature": 0,
        "max_new_tokens": DECODED_TOKENS,
        "ignore_eos": True,
        "logit_bias": {str(token): 100},
    }


async def _decode(manager: TokenizerManager, tokens: list[int]) -> list[float]:
    """Fixed tokens through the prefill path, then a forced one through the decode path."""
    request = GenerateReqInput(
        input_ids=tokens,
        sampling_params=_forcing(tokens[0]),
        return_logprob=True,
        logprob_start_len=0,  # which also keeps the prefix cache out
        token_ids_logprob=tokens[1:2],  # another token, since the forced one's is always 0
        log_metrics=False,
    )
    results = [result async for result in manager.generate_request(request, None)]
    scores = results[-1]["meta_info"]
    logprobs = [logprob for logprob, *_ in scores["input_token_logprobs"][1:]]
    return logprobs + [step[0][0] for step in scores["output_token_ids_logprobs"]]


async def _pool(manager: TokenizerManager, tokens: list[int]) -> list[float]:
    request = EmbeddingReqInput(input_ids=tokens, log_metrics=False)
    results = [result async for result in manager.generate_request(request, None)]
    values: list[float] = np.ravel(results[-1]["embedding"]).tolist()  # a score is one number
    return values
