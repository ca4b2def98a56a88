"""The vLLM plugin. Importing it changes nothing and imports no part of vLLM."""

import os
import sys

from llm_recover import options
from llm_recover.console import exit_on_error
from llm_recover.engine.lifeline import is_supervised
from vllm_recover.command import PLUGIN, check_version, is_supported_version


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in each of its processes."""
    serving = PLUGIN.recognises(sys.orig_argv)
    if not (serving or is_supervised()):
        return  # offline use, benchmarks and the other commands
    if not is_supported_version():
        flagged = any(word.partition("=")[0] == "--plugin" for word in sys.argv)
        with exit_on_error("llm-recover"):
            if is_supervised() or flagged or options.is_on(options.ENABLE_VARIABLE, os.environ):
                check_version()
        return
    from vllm_recover import hooks

    if serving:
        hooks.install_in_launcher()
    # Not in short-lived helpers. A forked core inherits the hooks and does not come here.
    if is_supervised() and (serving or "vllm.v1.engine.core" in sys.modules):
        hooks.install_in_core()
