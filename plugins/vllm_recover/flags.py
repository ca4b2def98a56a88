"""`--plugin recover` and `--recover-*` on vLLM's parser, and what follows from them."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from llm_recover import options
from llm_recover.contract.roles import Role
from llm_recover.engine.server import several
from llm_recover.system.console import exit_on_error
from vllm_recover import hosts, patching, refusals
from vllm_recover.command import SERVE_COMMAND, endpoint_of
from vllm_recover.server import inputs

_parsed = False


def add_flags(
    original: Callable[..., argparse.ArgumentParser], parser: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = original(parser)
    if "--headless" in parser._option_string_actions:  # a server's parser
        add_own_flags(parser)
        patching.wrap(parser, "parse_known_args", _parse_known_args)
    return parser


def add_own_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Recovery", "Fast failover, from llm-recover.")
    group.add_argument(
        "--plugin",
        choices=["recover"],
        default=argparse.SUPPRESS,
        help="Keep serving when the engine crashes or hangs.",
    )
    options.add_flags(group)


def _parse_known_args(
    original: Callable[..., tuple[argparse.Namespace, list[str]]], *args: object, **kwargs: object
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
    switched_on = "plugin" in args
    servers = count_servers(args)
    role = Role.SERVER if servers == 1 else Role.LAUNCHER
    check = refusals.check_arguments
    assignment = SERVE_COMMAND.activate(args, switched_on, check, endpoint_of, role, hosts.hosts_of)
    if not assignment:
        if options.is_switched_off(os.environ):
            args.middleware = [*args.middleware, "llm_recover.engine.server.liveness.Liveness"]
        return
    inputs.use_pinned(args)
    if assignment.rendezvous:
        hosts.meet_at(assignment.rendezvous, args)
    args.uds = assignment.http_socket
    # Last means outermost, so that the user's middleware sees the real client.
    args.middleware = [*args.middleware, "vllm_recover.server.frontend.Middleware"]
    if servers > 1:
        several.announce(servers)
        # Two engines must not add up their metrics, and a killed one would leave its folder.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(Path(assignment.http_socket).parent)


def count_servers(args: argparse.Namespace) -> int:
    """Only `vllm serve` starts several, and by default one for each rank that they balance."""
    if SERVE_COMMAND.server_module in sys.orig_argv:
        return 1
    if hosts.is_headless(args):
        return 0
    if args.api_server_count:
        return int(args.api_server_count)
    if args.data_parallel_external_lb or args.data_parallel_rank is not None:
        return 1
    if args.data_parallel_hybrid_lb or args.data_parallel_start_rank is not None:
        return int(args.data_parallel_size_local or 1)
    return int(args.data_parallel_size)
