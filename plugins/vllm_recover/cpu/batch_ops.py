"""Operators that turn vLLM's per-request state into a batch's inputs, and back.

A request's state lives in a fixed slot. `slots[i]` is the slot of the batch's i-th request,
whose tokens are `starts[i]` to `starts[i + 1]` of the batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _token_layout(slots: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch: its request's slot, and its index in that request's share."""
    bounds = starts[: len(slots) + 1].long()
    request = torch.repeat_interleave(bounds.diff())
    return slots.long()[request], torch.arange(len(request)) - bounds[request]


def init_cpu_memory_env(nodes: list[int]) -> None:
    """NUMA binding is left to the operating system."""


def gather_block_table_cpu(
    table: Tensor, output: Tensor, slots: Tensor, lengths: Tensor, padded_requests: int
) -> None:
    output[: len(slots)] = table[slots.long()]
    output[len(slots) : padded_requests] = 0


def compute_slot_mapping_cpu(
    table: Tensor,
    output: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    output.fill_(padding)
    if enabled:
        slot, _ = _token_layout(slots, starts)
        position = positions[: len(slot)]
        cell = table[slot, position // block_size].long() * block_size + position % block_size
        output[: len(slot)] = cell.masked_fill(slot < 0, padding)


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, table: Tensor, output: Tensor, block_size: int
) -> None:
    """For an encoder's scratch cache, whose table has a row for each request of the batch."""
    rows = torch.arange(len(starts) - 1)
    compute_slot_mapping_cpu(table, output, rows, starts, positions, block_size, True, -1)


def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    slot, index = _token_layout(slots, starts)
    positions[: len(slot)] = computed[slot] + index
    lengths.zero_()
    lengths[: len(slots)] = computed[slots.long()] + starts[: len(slots) + 1].diff()


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    upcoming: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    bounds = starts.tolist()
    for slot, start, stop in zip(slots.tolist(), bounds, bounds[1:], strict=False):
        remaining = tokens[slot, int(computed[slot]) : int(prefill_lengths[slot])]
        if len(remaining):
            input_ids[start:stop] = remaining[: stop - start]
            following = remaining[stop - start :][: len(upcoming)]
            upcoming[:, slot] = 0
            upcoming[: len(following), slot] = following


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    draft_tokens: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    new_tokens: int,
) -> Tensor:
    """Feed each decoding request its last token, and return the rows that need logits."""
    if (logit_count, new_tokens) != (len(slots), 1):
        raise NotImplementedError("LLM_RECOVER_CPU has no speculative decoding")
    slot = slots.long()
    last_rows = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prefill_lengths[slot]
    input_ids[last_rows[decoding]] = last_sampled.flatten()[slot[decoding]].to(input_ids.dtype)
    return last_rows


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """For each token of the batch, the one that follows it."""
    slot, index = _token_layout(slots, starts)
    following = (computed[slot] + index + 1).clamp(max=tokens.shape[1] - 1)
    return torch.nn.functional.pad(tokens[slot, following].long(), (0, count - len(slot)))


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    for request, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        scheduled = 0 if starts is None else starts[request + 1] - starts[request]
        computed[slot] += scheduled - rejected_counts[request]
        new = sampled[request, : int(sampled_counts[request])]
        if len(new):
            length = int(total_lengths[slot])
            tokens[slot, length : length + len(new)] = new[: tokens.shape[1] - length]
            total_lengths[slot] += len(new)
            last_sampled[slot] = new[-1]
            if token_counts is not None:
                counts = token_counts[slot]
                counts.index_add_(0, new.long(), torch.ones_like(new, dtype=counts.dtype))


OPERATORS: list[Callable[..., object]] = [
    init_cpu_memory_env,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    compute_slot_mapping_kernel_impl,
    prepare_pos_seq_lens_cpu,
    prepare_prefill_inputs_cpu,
    combine_sampled_and_draft_tokens_cpu,
    get_prompt_logprobs_token_ids_cpu,
    post_update_cpu,
]
