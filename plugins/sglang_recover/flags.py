"""`--enable-recover` and `--recover-*` on SGLang's parser, and what follows from them."""

import argparse
from collections.abc import Callable
from typing import Any

from llm_recover import options
from llm_recover.system.console import exit_on_error
from sglang_recover import hooks, refusals
from sglang_recover.command import LAUNCHER, endpoint_of
from sglang_recover.server import inputs

_api_server_is_prepared = False


def add_flags(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    group = parser.add_argument_group("Recovery", "Fast failover, from llm-recover.")
    group.add_argument(
        LAUNCHER.switch, action="store_true", help="Keep serving when the engine crashes or hangs."
    )
    options.add_flags(group)


def act_on_flags(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    with exit_on_error("llm-recover"):
        if LAUNCHER.activate(args, args.enable_recover, refusals.check_arguments, endpoint_of):
            inputs.use_pinned(args)
    return original(cls, args)


def prepare_api_server(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _api_server_is_prepared
    resolved = original(*args, **kwargs)
    if not _api_server_is_prepared:
        _api_server_is_prepared = True
        with exit_on_error("llm-recover"):
            hooks.apply(hooks.API_SERVER)
    return resolved
