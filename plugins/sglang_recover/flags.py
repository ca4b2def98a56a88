"""`--enable-recover` and `--recover-*` on SGLang's parser, and what follows from them."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.environ import envs

from llm_recover import options
from llm_recover.contract.hosts import Rendezvous, address_of
from llm_recover.contract.roles import Role
from llm_recover.engine.server import several
from llm_recover.engine.server.liveness import Liveness
from llm_recover.system import ports
from llm_recover.system.console import exit_on_error
from sglang_recover import hosts, refusals
from sglang_recover.command import SERVE_COMMAND, endpoint_of
from sglang_recover.server import inputs

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

WORKER_APP_MODULE = "sglang_recover.worker_app"
USERS_APP_VARIABLE = "LLM_RECOVER_SGLANG_APP"


def add_flags(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    add_own_flags(parser)


def add_own_flags(parser: argparse.ArgumentParser) -> None:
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
    has_api = args.nnodes <= 1 or args.node_rank == 0
    role = Role.SERVER if has_api and args.tokenizer_worker_num <= 1 else Role.LAUNCHER
    check = refusals.check_arguments
    with exit_on_error("llm-recover"):
        is_on = args.enable_recover
        assignment = SERVE_COMMAND.activate(args, is_on, check, endpoint_of, role, hosts.hosts_of)
        if assignment:
            args.ssl_keyfile_password = None  # the gateway's alone, as the key is
            inputs.use_pinned(args)
            _take_own_ports(args, assignment.rendezvous)
            if args.disaggregation_mode == "decode":  # by default a shadow would take a host pool
                backup = args.disaggregation_decode_retraction_backup
                args.disaggregation_decode_retraction_backup = backup or "cpu_tensor"
            if has_api and role is Role.LAUNCHER:
                _prepare_tokenizer_workers(args)
        elif options.is_switched_off(os.environ):
            _answer_liveness()
    return original(cls, args)


def _answer_liveness() -> None:
    from sglang.srt.entrypoints import http_server  # only this case needs it so soon

    http_server.app.add_middleware(Liveness)


def _take_own_ports(args: argparse.Namespace, rendezvous: Rendezvous | None) -> None:
    """Nobody outside the engine needs these, and a shadow could not have the same."""
    args.nccl_port = None  # SGLang then finds a free one
    args.dist_init_addr = None
    if rendezvous:
        args.dist_init_addr = address_of(rendezvous.leader_host, rendezvous.first_port)
    elif (args.attn_dp_size or 1) > 1:  # it would count from --port
        args.dist_init_addr = f"127.0.0.1:{ports.claim_block()}"


def _prepare_tokenizer_workers(args: argparse.Namespace) -> None:
    several.announce(args.tokenizer_worker_num)
    args.enable_http_worker_reuseport = False  # they share a Unix socket
    os.environ[USERS_APP_VARIABLE] = envs.SGLANG_HTTP_SERVER_APP_PATH.get()
    envs.SGLANG_HTTP_SERVER_APP_PATH.set(f"{WORKER_APP_MODULE}:app")
