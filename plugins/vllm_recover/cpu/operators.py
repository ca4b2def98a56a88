"""Puts the plain torch operators where vLLM looks for its compiled ones."""

import torch

from vllm_recover.cpu import batch_ops, layer_ops, sampling_ops, state_ops


def install() -> None:
    for module in (batch_ops, layer_ops, sampling_ops, state_ops):
        for operator in module.OPERATORS:
            setattr(torch.ops._C, operator.__name__, operator)
