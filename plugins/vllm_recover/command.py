"""Reads a vLLM serve command without importing vLLM, which takes seconds and gigabytes."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from llm_recover import options
from llm_recover.contract.plugin import Endpoint, EnginePlugin, Service, Tls, idle_seconds
from llm_recover.engine import lmcache, serve_command
from llm_recover.engine.server.routes import always_refused, repeatable
from vllm_recover import communicators, hosts, imports, routes
from vllm_recover.connectors import kinds
from vllm_recover.coupling import COUPLING
from vllm_recover.flag_kinds import FLAG_KINDS

_KEEP_ALIVE_VARIABLE = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"

SERVE_COMMAND = serve_command.ServeCommand(
    name="vLLM",
    switch="--plugin recover",
    server_module="vllm.entrypoints.openai.api_server",
    cli_module="vllm.entrypoints.cli.main",
    allow_list="VLLM_PLUGINS",
    coupling=COUPLING,
)


def endpoint_of(args: argparse.Namespace) -> Endpoint:
    """From vLLM's parsed arguments, or from ours."""
    tls = Tls(
        args.ssl_certfile,
        args.ssl_keyfile,
        args.ssl_ca_certs,
        args.ssl_cert_reqs,
        args.ssl_ciphers,
        is_renewed=bool(args.enable_ssl_refresh),
    )
    return Endpoint(
        args.host or "0.0.0.0", args.port, args.uds or None, tls if tls.certfile else None
    )


def _names_nixl(arguments: Sequence[str]) -> bool:
    """It may stand in JSON at any depth, or after a dotted flag."""
    return any(name in word for word in arguments for name in kinds.NIXL)


class VllmPlugin(EnginePlugin):
    def recognises(self, command: Sequence[str]) -> bool:
        return SERVE_COMMAND.server_arguments(command) is not None

    def check_installation(self) -> str | None:
        return SERVE_COMMAND.check_installation()

    def describe(self, command: Sequence[str]) -> Service:
        parser = serve_command.light_parser("--host", "--uds", "--ssl-ciphers", "--plugin")
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--ssl-cert-reqs", type=int, default=0)
        parser.add_argument("--enable-ssl-refresh", action=argparse.BooleanOptionalAction)
        parser.add_argument("--shutdown-timeout", type=int, default=0)
        args = SERVE_COMMAND.read(command, parser)
        flags = options.given_flags(args)
        if args.shutdown_timeout:
            flags.setdefault("drain_timeout", str(args.shutdown_timeout))
        readiness = frozenset(("/health", "/health_generate", "/ping"))
        return Service(
            endpoint_of(args),
            flags,
            readiness,
            always_refused(routes.classes()),
            args.engine_arguments,
            config_file=args.config,
            hub_token=serve_command.peek("--hf-token", args.engine_arguments),
            may_guard_metrics=bool(serve_command.peek("--middleware", args.engine_arguments)),
            root_path=serve_command.peek("--root-path", args.engine_arguments) or "",
            idle_seconds=idle_seconds(_KEEP_ALIVE_VARIABLE),
            repeatable_routes=repeatable(routes.classes()),
            runs_tools=bool(serve_command.peek("--tool-server", args.engine_arguments)),
            steering_routes=routes.STEERING,
            describing_routes=("/v1/models", "/version"),
            peer_flag="NixlConnector" if _names_nixl(args.engine_arguments) else None,
            queue_gauge="vllm:num_requests_waiting",
            takes_api_key=True,
            kv_tokens=("/metrics", r'kv_cache_size_tokens="(\d+)"'),
            inspector="vllm_recover.inspector",
            hosts=hosts.read(args.engine_arguments),
            modules_to_import=imports.MODULES,
            hints_in_paths=()
            if serve_command.peek("--served-model-name", args.engine_arguments)
            else None,
            check_engine=SERVE_COMMAND.check_source,
            distribution=SERVE_COMMAND.distribution,
            flag_kinds=FLAG_KINDS,
            communicators=communicators.for_snapshots(args.engine_arguments),
        )

    def environment(self, scratch: Path, own_network: bool) -> Mapping[str, str]:
        variables = {"VLLM_RPC_BASE_PATH": str(scratch), _KEEP_ALIVE_VARIABLE: "3600"}
        variables |= lmcache.ENVIRONMENT
        if own_network:
            variables["VLLM_HOST_IP"] = "127.0.0.1"
        return variables

    def demo_command(self, model: str, port: int, gpu: bool) -> list[str]:
        command = [str(Path(sys.executable).with_name("vllm")), "serve", model]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--max-model-len", "1024", "--max-num-seqs", "8"]
        command += ["--kv-cache-memory-bytes", str(256 << 20)]
        return command if gpu else [*command, "--dtype", "float32"]


PLUGIN = VllmPlugin()
