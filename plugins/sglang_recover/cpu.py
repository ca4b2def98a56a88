"""Runs SGLang's ordinary wheel on a CPU, for trying and testing: `LLM_RECOVER_CPU=1`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch import Tensor
from typing_extensions import override

from llm_recover.engine.rank.cpu_experts import mix_experts

if TYPE_CHECKING:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.topk import StandardTopKOutput


class SglangCpuPlatform(CpuDeviceMixin, SRTPlatform):
    # With `CPU`, SGLang would expect the CPU build of its kernels. Out of tree, it uses torch.
    _enum = PlatformEnum.OOT

    @override
    def get_default_attention_backend(self) -> str:
        return "torch_native"

    @override
    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"  # Inductor would need a C++ compiler

    @override
    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    @override
    def post_load_model(self, model: object) -> None:
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
        from sglang.srt.layers.moe import fused_moe_native
        from sglang.srt.runtime_context import get_lora, get_parallel

        from sglang_recover.cpu_attention import CpuAttention

        # Under SGLang's name for it, from which SGLang knows that it has no Triton.
        register_attention_backend("torch_native")(CpuAttention)
        if get_parallel().moe_ep_size > 1:
            fused_moe_native.moe_forward_native = _forward_own_experts
        if get_parallel().attn_dp_enabled:
            _exchange_tokens_on_cpu()
        if get_lora().enable_lora:
            _never_pin()


def _exchange_tokens_on_cpu() -> None:
    """For data-parallel attention. SGLang has this code, but takes it only in its CPU build."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention

    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor


@functools.cache
def _never_pin() -> None:
    """SGLang's LoRA code pins memory without asking the platform, and that needs a driver."""

    def unpinned(factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    for name in ("tensor", "zeros", "empty", "ones"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))
    Tensor.pin_memory = lambda self, device=None: self  # type: ignore[assignment, return-value]


def _forward_own_experts(
    layer: FusedMoE, x: Tensor, routing: StandardTopKOutput, config: MoeRunnerConfig
) -> Tensor:
    if (
        config.activation != "silu"
        or config.apply_router_weight_on_input
        or hasattr(layer, "w13_weight_bias")
    ):
        raise NotImplementedError("LLM_RECOVER_CPU divides only SiLU experts without a bias")
    return mix_experts(x, layer.w13_weight, layer.w2_weight, routing.topk_ids, routing.topk_weights)
