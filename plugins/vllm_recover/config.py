"""Adjusts vLLM's resolved configuration for a supervised engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.platforms import current_platform

from llm_recover.engine.server import several
from llm_recover.errors import UsageError
from llm_recover.options import CPU_VARIABLE
from llm_recover.system.console import exit_on_error
from vllm_recover import cpu, refusals
from vllm_recover.server import cache_keys

if TYPE_CHECKING:
    from vllm.config import CacheConfig, ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

_CUDA_WORKER = "rank.cuda_worker.CudaWorker"


def create_engine_config(
    original: Callable[..., VllmConfig], engine_args: EngineArgs, *args: object, **kwargs: object
) -> VllmConfig:
    several.join()
    if engine_args.kv_transfer_config or engine_args.kv_offloading_size:
        _adapt_to_connector(engine_args)
    config = cache_keys.configure(lambda chosen: original(chosen, *args, **kwargs), engine_args)
    with exit_on_error("llm-recover"):
        refusals.check_model(config.model_config)
        worker = _choose_worker(config.model_config)
        if worker == _CUDA_WORKER:
            _use_extensible_kv_cache(config.cache_config)
    config.parallel_config.worker_cls = f"vllm_recover.{worker}"
    return config


def _adapt_to_connector(engine_args: EngineArgs) -> None:
    if engine_args.kv_transfer_config:  # or a request would fail with the server of its prompt
        engine_args.kv_transfer_config.kv_load_failure_policy = "recompute"
    has_fixed_size = engine_args.kv_cache_memory_bytes or engine_args.num_gpu_blocks_override
    if current_platform.is_cuda() and not has_fixed_size:
        # vLLM would go without it to keep NVLink for NIXL. Asked for, it warns of that loss.
        engine_args.enable_extensible_kv_cache = True


def _choose_worker(model: ModelConfig) -> str:
    is_encoder = model.attn_type == "encoder_only"
    if current_platform.is_cuda():
        return "rank.encoder_worker.EncoderWorker" if is_encoder else _CUDA_WORKER
    platform = f"{type(current_platform).__module__}.{type(current_platform).__name__}"
    if platform == cpu.PLATFORM:
        return "cpu.worker.CpuEncoderWorker" if is_encoder else "cpu.worker.CpuWorker"
    # vLLM's native CPU builds keep weights in oneDNN handles, where we cannot share them.
    raise UsageError(f"recovery needs an NVIDIA GPU, or {CPU_VARIABLE}=1; vLLM chose {platform}")


def _use_extensible_kv_cache(cache: CacheConfig) -> None:
    """Parking depends on it. vLLM turns it off for a fixed KV size, which our worker honours."""
    fixed_size = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    if not (cache.enable_extensible_kv_cache or fixed_size):
        raise UsageError("recovery needs the extensible KV cache, which this model turns off")
    cache.enable_extensible_kv_cache = True
