"""The vLLM plugin. Importing it changes nothing and imports no part of vLLM."""

import sys

from llm_recover.engine.supervision import is_supervised
from llm_recover.system.console import exit_on_error
from vllm_recover.command import LAUNCHER, PLUGIN


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in each of its processes."""
    with exit_on_error("llm-recover"):
        if not LAUNCHER.wants_hooks():
            return
    from vllm_recover import hooks

    serving = PLUGIN.recognises(sys.orig_argv)
    if serving:
        hooks.install_in_launcher()
    if is_supervised():
        hooks.install_everywhere()
    # Not in short-lived helpers. A forked core inherits the hooks and does not come here.
    if is_supervised() and (serving or "vllm.v1.engine.core" in sys.modules):
        hooks.install_in_core()
