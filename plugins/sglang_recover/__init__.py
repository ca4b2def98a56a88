"""The SGLang plugin. Importing it changes nothing and imports no part of SGLang."""

import os

from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.system.console import exit_on_error
from sglang_recover.command import LAUNCHER


def register() -> None:
    """The `sglang.srt.plugins` entry point. SGLang calls it in each of its processes."""
    with exit_on_error("llm-recover"):
        if LAUNCHER.wants_hooks():
            from sglang_recover import hooks

            hooks.register()


def select_platform() -> str | None:
    """The `sglang.srt.platforms` entry point."""
    with exit_on_error("llm-recover"):
        return "sglang_recover.cpu:TorchCpuPlatform" if is_on(CPU_VARIABLE, os.environ) else None
