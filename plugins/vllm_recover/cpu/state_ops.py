"""The operators of Mamba layers, one token at a time. A state is `[head, channel, state]`."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def mamba_chunk_scan_fwd_cpu(
    output: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    decay: Tensor,
    write: Tensor,
    read: Tensor,
    skip: Tensor | None,
    gate: Tensor | None,
    starts: Tensor,
    chunk_states: Tensor | None = None,  # vLLM 0.35 passes neither of these
    chunk_starts: Tensor | None = None,
) -> None:
    if chunk_states is not None:
        raise NotImplementedError("with Mamba, LLM_RECOVER_CPU needs --no-enable-prefix-caching")
    for state, (start, stop) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, stop):
            output[t] = _step(state, x[t], dt[t, :, None], decay[:, None, None], write[t], read[t])
    _finish(output, x, None if skip is None else skip.view(len(decay), -1), gate)


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    decay: Tensor,
    write: Tensor,
    read: Tensor,
    skip: Tensor | None,
    gate: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    slots: Tensor,
    new_slots: Tensor | None,
    null_slot: int,
    output: Tensor,
    accepted_tokens: Tensor | None,
    starts: Tensor | None,
) -> None:
    if accepted_tokens is not None or x.dim() != 3:
        raise NotImplementedError("LLM_RECOVER_CPU has only Mamba-2, without speculation")
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = functional.softplus(dt) if dt_softplus else dt
    targets = slots if new_slots is None else new_slots
    pairs = zip(slots.flatten().tolist(), targets.flatten().tolist(), strict=True)
    for t, (slot, target) in enumerate(pairs):
        if slot != null_slot:
            state = states[slot].to(torch.float32, copy=True)
            output[t] = _step(state, x[t], dt[t], decay, write[t], read[t])
            states[target] = state
    _finish(output, x, skip, gate)


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    windows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    starts: Tensor | None,
    null_slot: int,
) -> Tensor:
    """A window holds each channel's last inputs."""
    if x.dim() != 2 or len(x) != len(slots):
        raise NotImplementedError("LLM_RECOVER_CPU has only Mamba-2, without speculation")
    output = torch.zeros_like(x)
    past = weight.shape[1] - 1
    for t, slot in enumerate(slots.flatten().tolist()):
        if slot != null_slot:
            inputs = torch.cat([windows[slot, :, :past], x[t, :, None]], dim=1)
            windows[slot, :, :past] = inputs[:, 1:]
            output[t] = (inputs * weight).sum(1) + (0 if bias is None else bias)
    return functional.silu(output) if activation else output


def _step(
    state: Tensor, x: Tensor, dt: Tensor, decay: Tensor, write: Tensor, read: Tensor
) -> Tensor:
    heads_per_group = len(state) // len(write)
    write = write.float().repeat_interleave(heads_per_group, 0)[:, None]
    read = read.float().repeat_interleave(heads_per_group, 0)[:, None]
    state.mul_((dt[..., None] * decay).exp()).add_((dt * x)[..., None] * write)
    return (state * read).sum(-1)


def _finish(output: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> None:
    if skip is not None:
        output.add_(x * skip)
    if gate is not None:
        output.mul_(functional.silu(gate))


OPERATORS: list[Callable[..., object]] = [
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
    causal_conv1d_update_cpu_vec,
]
