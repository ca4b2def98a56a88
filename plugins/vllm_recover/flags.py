"""`--plugin recover` and `--recover-*` on vLLM's parser, and what follows from them."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from llm_recover import options
from llm_recover.console import exit_on_error
from llm_recover.engine import lifeline
from llm_recover.errors import UsageError
from vllm_recover import hooks, refusals
from vllm_recover.command import endpoint_of

_parsed = False


def add_flags(
    original: Callable[..., argparse.ArgumentParser], parser: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = original(parser)
    if "--headless" in parser._option_string_actions:  # a server's parser
        group = parser.add_argument_group("Recovery", "Fast failover, from llm-recover.")
        group.add_argument(
            "--plugin",
            choices=["recover"],
            default=argparse.SUPPRESS,
            help="Keep serving when the engine crashes or hangs.",
        )
        options.add_flags(group)
        hooks.wrap(parser, "parse_known_args", _parse_known_args)
    return parser


def _parse_known_args(
    original: Callable[..., tuple[argparse.Namespace, list[str]]], *args: Any, **kwargs: Any
) -> tuple[argparse.Namespace, list[str]]:
    global _parsed
    parsed, unknown = original(*args, **kwargs)
    # vLLM parses again later, to learn the defaults. Unknown flags are for it to report.
    if not _parsed and not unknown:
        _parsed = True
        with exit_on_error("llm-recover"):
            _act_on(parsed)
    return parsed, unknown


def _act_on(args: argparse.Namespace) -> None:
    if lifeline.is_supervised():
        refusals.check_arguments(args)
        _become_engine(args)
    elif "plugin" in args or options.is_on(options.ENABLE_VARIABLE, os.environ):
        refusals.check_arguments(args)
        lifeline.hand_over_to_supervisor()
    elif options.given_flags(args):
        raise UsageError("the --recover-* flags need --plugin recover")


def _become_engine(args: argparse.Namespace) -> None:
    assignment = lifeline.join("API server").assignment
    if endpoint_of(args) != assignment.endpoint:
        raise UsageError(
            f"vLLM reads its address as {endpoint_of(args)}, but we listen on "
            f"{assignment.endpoint}; write --host, --port, --uds and --ssl-* out in full"
        )
    args.uds = assignment.http_socket
    args.ssl_certfile = args.ssl_keyfile = args.ssl_ca_certs = None  # the gateway ends TLS
    # Last means outermost, so that the user's middleware sees the real client.
    args.middleware = [*args.middleware, "vllm_recover.frontend.Middleware"]
