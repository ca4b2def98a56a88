"""`--enable-recover` and `--recover-*` on SGLang's parser, and what follows from them."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from llm_recover import options
from llm_recover.system.console import exit_on_error
from sglang_recover import refusals
from sglang_recover.command import SERVE_COMMAND, endpoint_of
from sglang_recover.server import inputs

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def add_flags(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    group = parser.add_argument_group("Recovery", "Fast failover, from llm-recover.")
    group.add_argument(
        SERVE_COMMAND.switch,
        action="store_true",
        help="Keep serving when the engine crashes or hangs.",
    )
    options.add_flags(group)


def act_on_flags(
    original: Callable[..., ServerArgs], cls: type[ServerArgs], args: argparse.Namespace
) -> ServerArgs:
    with exit_on_error("llm-recover"):
        if SERVE_COMMAND.activate(args, args.enable_recover, refusals.check_arguments, endpoint_of):
            args.ssl_keyfile_password = None  # the gateway's alone, as the key is
            inputs.use_pinned(args)
    return original(cls, args)
