"""Attention and activations. KV caches are `[block, head, position in block, channel]`."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, table: Tensor, neox: bool
) -> None:
    cos, sin = table[positions.flatten()].unsqueeze(1).chunk(2, dim=-1)
    for projection in (query, key):
        if projection is not None:
            rotated = projection.view(len(cos), -1, head_size)[..., : table.shape[-1]]
            if neox:
                x, y = rotated.chunk(2, dim=-1)
            else:
                x = rotated[..., ::2]
                y = rotated[..., 1::2]
            new_x = x * cos - y * sin
            new_y = y * cos + x * sin
            x.copy_(new_x)
            y.copy_(new_y)


def gelu_new(output: Tensor, x: Tensor) -> None:
    output.copy_(functional.gelu(x, approximate="tanh"))


def gelu_quick(output: Tensor, x: Tensor) -> None:
    output.copy_(x * torch.sigmoid(1.702 * x))


def get_scheduler_metadata(*_: object) -> None:
    """The compiled attention divides its work between threads with this. Ours needs none."""


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, cells: Tensor, *_: object
) -> None:
    if key_cache.dtype != key.dtype:
        raise NotImplementedError("LLM_RECOVER_CPU has no quantised KV cache")
    (rows,) = torch.where(cells >= 0)
    block_size = key_cache.shape[2]
    blocks = cells[rows] // block_size
    offsets = cells[rows] % block_size
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    metadata: None,
    sinks: Tensor | None,
    *_: object,
) -> None:
    if softcap or alibi_slopes is not None or sinks is not None:
        raise NotImplementedError("LLM_RECOVER_CPU has only plain attention")
    spans = pairwise(starts.tolist())
    for (start, stop), length, blocks in zip(spans, lengths.tolist(), block_table, strict=False):
        if start == stop:
            continue
        earlier = length - (stop - start)
        visible = torch.ones(stop - start, length, dtype=torch.bool)
        if causal:
            visible = visible.tril(earlier)
        if window > 0:
            visible = visible.triu(earlier - window + 1).tril(earlier + window - 1)
        attended = functional.scaled_dot_product_attention(
            query[None, start:stop].transpose(1, 2),
            _context(key_cache, blocks, length),
            _context(value_cache, blocks, length),
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        )
        output[start:stop] = attended[0].transpose(0, 1).reshape(output[start:stop].shape)


def mla_decode_kvcache(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """An MLA cache has one head, whose keys begin with its values."""
    for row, (blocks, length) in enumerate(zip(block_table, lengths.tolist(), strict=False)):
        keys = _context(cache[:, None], blocks, length)[0, 0]
        output[row] = (scale * query[row] @ keys.T).softmax(-1) @ keys[:, : output.shape[-1]]


def _context(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """A request's cached rows, as `[1, head, position, channel]`."""
    block_size = cache.shape[2]
    if length <= block_size:
        return cache[None, int(blocks[0]), :, :length]
    used = blocks[: math.ceil(length / block_size)].tolist()
    return torch.cat([cache[block] for block in used], dim=1)[None, :, :length]


OPERATORS: list[Callable[..., object]] = [
    rotary_embedding,
    gelu_new,
    gelu_quick,
    mla_decode_kvcache,
    get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
]
