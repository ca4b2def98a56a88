"""The rows of the matrix, and how a test says which cell it fills."""

import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from harness.checkpoints import write_llama, write_moe
from tests.matrix import checkpoints, large_models
from tests.simulated_gpu.cards import B200, H100, SMALL, Card


def cell(row, check):
    """For a test whose id names an engine. `page.py` lists the rows and the checks."""
    return pytest.mark.cell(row, check)


@dataclass(frozen=True)
class Row:
    write: Callable
    vllm: tuple[str, ...] = ()
    sglang: tuple[str, ...] = ()
    card: Card = SMALL

    def flags(self, engine, model):
        return [flag.replace("MODEL", str(model)) for flag in getattr(self, engine)]


_DRAFT = {"method": "draft_model", "model": "MODEL/draft", "num_speculative_tokens": 2}

# Those that are checked at the loader.
ROWS = {
    "dense": Row(write_llama),
    "moe": Row(write_moe, ("--dtype", "bfloat16"), ("--dtype", "bfloat16")),
    "mla": Row(checkpoints.write_mla),
    "hybrid": Row(checkpoints.write_hybrid, sglang=("--max-mamba-cache-size", "64")),
    "fp8": Row(checkpoints.write_fp8),
    "block-fp8": Row(checkpoints.write_block_fp8),
    "nvfp4": Row(checkpoints.write_nvfp4),
    "awq": Row(checkpoints.write_awq),
    "gptq": Row(checkpoints.write_gptq),
    "int8": Row(checkpoints.write_int8),
    "fp8-kv": Row(
        checkpoints.write_fp8_kv,
        ("--kv-cache-dtype", "fp8"),
        ("--kv-cache-dtype", "fp8_e4m3"),
    ),
    "draft": Row(
        checkpoints.write_with_draft,
        ("--speculative-config", json.dumps(_DRAFT)),
        (
            *("--speculative-algorithm", "STANDALONE"),
            *("--speculative-draft-model-path", "MODEL/draft"),
        ),
    ),
    "vision": Row(checkpoints.write_vision),
}

_MTP = (
    ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3})),
    (
        *("--speculative-algorithm", "NEXTN", "--speculative-num-steps", "3"),
        *("--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"),
    ),
)
_ARCHITECTURES = {
    "qwen3_next": (large_models.write_qwen3_next, *_MTP),
    "deepseek_v4": (
        large_models.write_deepseek_v4,
        ("--kv-cache-dtype", "fp8"),
        ("--swa-full-tokens-ratio", "0.5"),
    ),
    "glm": (large_models.write_glm, (), ()),
}
# Each precision on the first card that computes in it.
LARGE_ROWS = {
    f"{name}_{precision}": Row(functools.partial(write, precision=precision), *flags, card)
    for name, (write, *flags) in _ARCHITECTURES.items()
    for precision, card in (("fp8", H100), ("nvfp4", B200))
}
# Its layer for drafts is not quantised, which SGLang must be told.
LARGE_ROWS["qwen3_next_nvfp4"] = dataclasses.replace(
    LARGE_ROWS["qwen3_next_nvfp4"],
    sglang=(*_MTP[1], "--speculative-draft-model-quantization", "unquant"),
)
