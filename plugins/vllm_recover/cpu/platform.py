"""vLLM's CPU platform, with plain torch in place of the compiled kernels that the wheel lacks."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from typing_extensions import override
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from llm_recover.system.units import GIB

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_FOR_COMPILED_KERNELS = ("LD_PRELOAD", "TORCHINDUCTOR_CPP_DYNAMIC_THREADS")


class VllmCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would need a C++ compiler

    @classmethod
    @override
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # x86 would demand triton-cpu

    @classmethod
    @override
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True  # also where a GPU makes Triton available

    @classmethod
    @override
    def get_device_communicator_cls(cls) -> str:
        return "vllm_recover.cpu.communicator.UnevenCommunicator"

    @classmethod
    @override
    def import_kernels(cls) -> None:
        from vllm_recover.cpu import operators

        operators.install()

    @classmethod
    @override
    def register_triton_kernel_overrides(cls) -> None:
        """There is no Triton here, but this is where a worker lets a platform swap kernels."""
        from vllm_recover.cpu import experts

        experts.install()

    @classmethod
    @override
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode  # not at the top: it imports the platform

        # As --enforce-eager: torch.compile cannot trace operators that are Python functions.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    @override
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # Unless this exists, each data-parallel rank demands a NUMA node of its own.
        os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
        cache = vllm_config.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            cache.kv_cache_memory_bytes = GIB  # vLLM would take nearly all of the machine's memory
        # These serve compiled kernels, of which there are none, and would rule out a fork.
        before = {name: os.environ.get(name) for name in _FOR_COMPILED_KERNELS}
        super().check_and_update_config(vllm_config)
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
