"""vLLM's mixture-of-experts layers in plain torch."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from llm_recover.engine.rank.cpu_experts import mix_experts


def install() -> None:
    replacements = {"process_weights_after_loading": _keep_layout, "apply": _apply}
    for name, replacement in replacements.items():
        setattr(CPUUnquantizedExperts, name, replacement)


def _keep_layout(experts: CPUUnquantizedExperts, layer: torch.nn.Module) -> None:
    """Torch multiplies the checkpoint's layout as it is."""


def _apply(
    experts: CPUUnquantizedExperts,
    *,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: MoEActivation,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **_: object,
) -> None:
    if activation.value != "silu" or apply_router_weight_on_input or experts.w1_bias is not None:
        raise NotImplementedError("LLM_RECOVER_CPU has only SiLU experts without a bias")
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    output.copy_(mix_experts(hidden_states, w1, w2, local_ids, topk_weights))
