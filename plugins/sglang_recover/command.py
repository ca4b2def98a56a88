"""Reads an SGLang serve command without importing SGLang."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from llm_recover import options
from llm_recover.contract.plugin import Endpoint, Service, Tls, idle_seconds
from llm_recover.engine import lmcache, serve_command
from llm_recover.engine.server.routes import always_refused, repeatable
from sglang_recover import communicators, hosts, imports, routes
from sglang_recover.coupling import COUPLING
from sglang_recover.flag_kinds import FLAG_KINDS

_KEEP_ALIVE_VARIABLE = "SGLANG_TIMEOUT_KEEP_ALIVE"
# SGLang chooses a chat template by these words in the model's path.
_TEMPLATE_HINTS = (
    *("deepseek", "internvl", "janus", "llava", "minicpm", "moss", "ocr", "phi-4", "points"),
    *("unlimited", "vicuna", "-vl", "whisper"),
)

SERVE_COMMAND = serve_command.ServeCommand(
    name="SGLang",
    switch="--enable-recover",
    server_module="sglang.launch_server",
    cli_module="sglang.cli.main",
    allow_list="SGLANG_PLUGINS",
    coupling=COUPLING,
)


def endpoint_of(args: argparse.Namespace) -> Endpoint:
    """From SGLang's parsed arguments, or from ours."""
    tls = Tls(
        args.ssl_certfile,
        args.ssl_keyfile,
        args.ssl_ca_certs,
        key_password=args.ssl_keyfile_password,
        is_renewed=args.enable_ssl_refresh,
    )
    return Endpoint(args.host, args.port, tls=tls if tls.certfile else None, ipv6_only=True)


class SglangPlugin:
    def recognises(self, command: Sequence[str]) -> bool:
        return SERVE_COMMAND.server_arguments(command) is not None

    def check_installation(self) -> str | None:
        return SERVE_COMMAND.check_installation()

    def describe(self, command: Sequence[str]) -> Service:
        parser = serve_command.light_parser("--ssl-keyfile-password")
        parser.add_argument("--host", default="127.0.0.1")
        parser.add_argument("--port", type=int, default=30000)
        parser.add_argument("--enable-ssl-refresh", action="store_true")
        parser.add_argument(SERVE_COMMAND.switch, action="store_true")
        args = SERVE_COMMAND.read(command, parser)
        readiness = frozenset(("/health", "/health_generate", "/ping", "/ready"))
        flags = options.given_flags(args)
        tool_server = serve_command.peek("--tool-server", args.engine_arguments)
        role = serve_command.peek("--disaggregation-mode", args.engine_arguments)
        has_served_name = serve_command.peek("--served-model-name", args.engine_arguments)
        return Service(
            endpoint_of(args),
            flags,
            readiness,
            always_refused(routes.CLASSES),
            args.engine_arguments,
            config_file=args.config,
            idle_seconds=idle_seconds(_KEEP_ALIVE_VARIABLE),
            repeatable_routes=repeatable(routes.CLASSES),
            runs_tools=bool(tool_server or os.environ.get("EXA_API_KEY")),
            steering_routes=routes.STEERING,
            describing_routes=("/v1/models", "/model_info", "/get_model_info"),
            peer_flag="--disaggregation-mode" if role not in (None, "null") else None,
            queue_gauge="sglang:num_queue_reqs",
            takes_api_key=True,
            kv_tokens=("/server_info", r'"max_total_num_tokens":\s*(\d+)'),
            inspector="sglang_recover.inspector",
            hosts=hosts.read(args.engine_arguments),
            modules_to_import=imports.modules(),
            hints_in_paths=_TEMPLATE_HINTS if has_served_name else None,
            check_engine=SERVE_COMMAND.check_source,
            distribution=SERVE_COMMAND.distribution,
            flag_kinds=FLAG_KINDS,
            communicators=communicators.for_snapshots(args.engine_arguments),
        )

    def environment(self, scratch: Path, own_network: bool) -> Mapping[str, str]:
        variables = {"PROMETHEUS_MULTIPROC_DIR": str(scratch), _KEEP_ALIVE_VARIABLE: "3600"}
        variables |= lmcache.ENVIRONMENT | imports.environment()
        if own_network:
            variables["SGLANG_HOST_IP"] = "127.0.0.1"
        return variables

    def demo_command(self, model: str, port: int, gpu: bool) -> list[str]:
        command = [str(Path(sys.executable).with_name("sglang")), "serve", model]
        command += ["--host", "127.0.0.1", "--port", str(port), "--sleep-on-idle"]
        command += ["--context-length", "1024", "--max-total-tokens", "4096"]
        command += ["--grammar-backend", "none"]
        if gpu:  # the backends that need no further package
            return [*command, "--attention-backend", "triton", "--sampling-backend", "pytorch"]
        return [*command, "--device", "cpu", "--dtype", "float32", "--disable-overlap-schedule"]


PLUGIN = SglangPlugin()
