"""The SGLang plugin. Importing it changes nothing and imports no part of SGLang.

SGLang calls the two entry points below, and the supervisor uses `command.PLUGIN`. Start reading at
`hooks`, which leads from each of SGLang's processes to our code for it:

- the launcher: `flags` and `refusals`;
- the API server: the package `server`, with the classes of its routes in `routes`;
- the launcher of a further node: `follower`, with the flags for that in `hosts`;
- each scheduler: the package `rank`, which the API server reaches through `rank_calls`;
- each of several tokenizer workers: `worker_app`, and then the same as the API server;
- the detokenizer and the data-parallel controller: `relays`.

`connections` tells each what the KV cache is shared with.
`coupling` lists what we use of SGLang, with the reason for each hook.
"""

import os

from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.system.console import exit_on_error
from sglang_recover.command import SERVE_COMMAND


def register() -> None:
    """The `sglang.srt.plugins` entry point. SGLang calls it in each of its processes."""
    with exit_on_error("llm-recover"):
        if SERVE_COMMAND.wants_hooks():
            from sglang_recover import hooks

            hooks.register()


def select_platform() -> str | None:
    """The `sglang.srt.platforms` entry point."""
    with exit_on_error("llm-recover"):
        return "sglang_recover.cpu:SglangCpuPlatform" if is_on(CPU_VARIABLE, os.environ) else None
