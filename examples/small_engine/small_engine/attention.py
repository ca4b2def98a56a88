"""Attention over the static KV cache, through transformers' own extension point."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "small_engine"


class AttentionLayer(Protocol):
    layer_idx: int


@dataclass(frozen=True)
class Batch:
    """Where a step's rows are in the cache. The model hands it down to every layer."""

    # Each comment names the tensor's dimensions.
    cache: torch.Tensor  # layer, keys or values, slot, position, KV head, width of a head
    slots: torch.Tensor  # row
    positions: torch.Tensor  # row, token


def attend(
    layer: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    scaling: float,
    batch: Batch,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Touches only the slots of the batch, so the others need have no memory behind them."""
    keys = _extend(batch.cache[layer.layer_idx, 0], key, batch)
    values = _extend(batch.cache[layer.layer_idx, 1], value, batch)
    rows, kv_heads, context, width = keys.shape
    # The heads that share a KV head count as more queries, so that no key is copied for them.
    grouped = query.reshape(rows, kv_heads, -1, width)
    positions = batch.positions.repeat(1, query.shape[1] // kv_heads)
    visible = torch.arange(context, device=query.device) <= positions[:, None, :, None]
    result = scaled_dot_product_attention(grouped, keys, values, visible, scale=scaling)
    return result.reshape(query.shape).transpose(1, 2), None


def _extend(cache: torch.Tensor, new: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Store `new`, and return all that the rows' slots hold. Both have the heads first."""
    cache[batch.slots[:, None], batch.positions] = new.transpose(1, 2)
    # What lies after a row's tokens may be anything, and a NaN would pass attention's mask.
    is_stale = torch.arange(cache.shape[1], device=cache.device) > batch.positions[:, -1:]
    return cache[batch.slots].masked_fill_(is_stale[:, :, None, None], 0).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, attend)
