"""The vLLM plugin. Importing it changes nothing and imports no part of vLLM.

The supervisor uses `command.PLUGIN`, and vLLM calls `register`. `coupling` lists every patch. The
code for vLLM's processes is in `server`, `coordinator`, `core` and `rank`.
`hosts` reads a command's place among several.
`kv` is how the core keeps the KV cache, and `connectors` how it shares it. `cpu` runs it all
without a GPU.
"""

import multiprocessing
import sys

from llm_recover.engine.supervision import is_supervised
from llm_recover.system.console import exit_on_error
from vllm_recover import coupling, patching
from vllm_recover.command import PLUGIN, SERVE_COMMAND

_SPAWNED_SERVER = "ApiServer_"  # how vLLM names each of several


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in each of its processes."""
    with exit_on_error("llm-recover"):
        if not SERVE_COMMAND.wants_hooks():
            return
    is_launcher = PLUGIN.recognises(sys.orig_argv)
    if is_launcher:
        patching.apply(coupling.IN_LAUNCHER)
    if not is_supervised():
        return
    if is_launcher:
        patching.apply(coupling.IN_SUPERVISED_LAUNCHER)
    if is_launcher or multiprocessing.current_process().name.startswith(_SPAWNED_SERVER):
        patching.apply(coupling.IN_LAUNCHER_AND_SERVERS)
    patching.apply(coupling.IN_EVERY_PROCESS)
    # A forked core inherits the launcher's patches, and a spawned one has imported its module.
    # vLLM's short-lived helpers are spared that import.
    if is_launcher or "vllm.v1.engine.core" in sys.modules:
        from vllm_recover import core

        patching.apply(coupling.IN_CORE)
        core.add_utility_methods()
