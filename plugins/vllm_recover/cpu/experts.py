"""Mixture-of-experts layers in plain torch. Unlike the compiled kernel, they know which of the
experts this rank holds, so expert parallelism works."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


def install() -> None:
    CPUUnquantizedExperts.process_weights_after_loading = _keep_layout
    CPUUnquantizedExperts.apply = _apply


def _keep_layout(experts: Any, layer: torch.nn.Module) -> None:
    """Torch multiplies the checkpoint's layout as it is."""


def _apply(
    experts: Any,
    *,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **_: object,
) -> None:
    if activation.value != "silu" or apply_router_weight_on_input or experts.w1_bias is not None:
        raise NotImplementedError("LLM_RECOVER_CPU has only SiLU experts without a bias")
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    result = torch.zeros_like(hidden_states)
    for expert in local_ids[local_ids >= 0].unique().tolist():
        tokens, choices = torch.where(local_ids == expert)
        gate, up = functional.linear(hidden_states[tokens], w1[expert]).chunk(2, dim=-1)
        contribution = functional.linear(functional.silu(gate) * up, w2[expert])
        weights = topk_weights[tokens, choices, None].to(result.dtype)
        result.index_add_(0, tokens, contribution * weights)
    output.copy_(result)
