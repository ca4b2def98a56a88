"""Runs vLLM's ordinary CUDA wheel on a CPU, for trying and testing: `LLM_RECOVER_CPU=1`.

vLLM calls `select_platform`. Under recovery its worker is `worker.CpuWorker`.
"""

import os

from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.system.console import exit_on_error

PLATFORM = "vllm_recover.cpu.platform.VllmCpuPlatform"


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    with exit_on_error("llm-recover"):
        return PLATFORM if is_on(CPU_VARIABLE, os.environ) else None
