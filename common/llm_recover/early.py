"""Hands a serve command that has our flag to the supervisor, before the engine is imported.

An engine loads its plugins only after most of its imports, which the supervisor has no use for. So
each plugin installs a `.pth` file, with which Python calls this as it starts that engine's program.
Other packages may not be on the path yet, so this imports only the standard library. Whatever it
leaves alone, such as a flag in a `--config` file, the plugin's entry point hands over later.
"""

import itertools
import os
import sys
from collections.abc import Mapping
from typing import NoReturn

OFF_WORDS = ("0", "false", "no", "off")


def hand_over_if_asked(switch: str, server_module: str) -> None:
    """`switch` is the flag, with its value if it has one."""
    program, *arguments = sys.orig_argv[-len(sys.argv) :]
    is_server = program == server_module or arguments[:1] == ["serve"]
    pairs = map(" ".join, itertools.pairwise(arguments))
    is_asked = not {switch, switch.replace(" ", "=")}.isdisjoint([*arguments, *pairs])
    wants_help = any(word.partition("=")[0] in ("-h", "--help") for word in arguments)
    is_off = os.environ.get("LLM_RECOVER", "").strip().lower() in OFF_WORDS
    has_supervisor = "LLM_RECOVER_ENGINE_ID" in os.environ
    if is_server and is_asked and not (wants_help or is_off or has_supervisor):
        become_supervisor(os.environb)


def become_supervisor(environment: Mapping[bytes, bytes]) -> NoReturn:
    """That of the command which started this process."""
    # -P: a directory that happens to be the current one must not shadow our imports.
    supervisor = [sys.executable, "-P", "-m", "llm_recover", "serve", "--"]
    os.execve(sys.executable, [*supervisor, sys.executable, *sys.orig_argv[1:]], environment)
