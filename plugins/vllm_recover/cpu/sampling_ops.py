"""The sampler's operators. Row i of `logits` belongs to the request in `slots[i]`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # spreads neighbouring positions over all seeds


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The noise depends on seed and position alone, so a seeded request repeats on any engine."""
    chosen = logits.argmax(dim=-1)
    for row, slot in enumerate(slots.tolist()):
        temperature = float(temperatures[slot]) if slot >= 0 else 0.0
        if temperature:
            seed = (int(seeds[slot]) + int(positions[row]) * _GOLDEN_RATIO) % 2**64
            generator = torch.Generator().manual_seed(seed)
            uniform = torch.rand(logits.shape[1], generator=generator, dtype=torch.float64)
            scores = logits[row] / temperature if apply_temperature else logits[row]
            chosen[row] = (scores - (-uniform.log()).log()).argmax()
    return chosen


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_if_forced: Tensor,
    stop_tokens: Tensor,
    check_forced: bool,
) -> None:
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if len(allowed := allowed_tokens[slot, : int(allowed_counts[slot])].long()):
            row += torch.full_like(row, -math.inf).index_fill_(0, allowed, 0)
        biased = int(bias_counts[slot])
        row.index_add_(0, bias_tokens[slot, :biased].long(), biases[slot, :biased].to(row.dtype))
        if position + 1 < min_lengths[slot]:
            stops = stop_tokens[slot, : int(stop_counts[slot])].long()
            masked = row.index_fill(0, stops, -math.inf)
            if not (check_forced and may_stop_if_forced[slot] and masked.max() == -math.inf):
                row.copy_(masked)


OPERATORS: list[Callable[..., object]] = [gumbel_sample_cpu, apply_logit_bias_cpu]
