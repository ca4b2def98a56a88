"""Reads a vLLM serve command without importing vLLM, which takes seconds and gigabytes."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import yaml

from llm_recover import options
from llm_recover.engine.plugin import Endpoint, Service, Tls
from llm_recover.errors import UsageError

SUPPORTED_VERSION = "0.35"

_CLI_NAMES = ("vllm", "vllm.entrypoints.cli.main")
_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_TEXT_FLAGS = ("host", "uds", "ssl-certfile", "ssl-keyfile", "ssl-ca-certs", "ssl-ciphers")

# These exist only with VLLM_SERVER_DEV_MODE=1.
_REFUSED_ROUTES = {
    **dict.fromkeys(
        ("/sleep", "/wake_up", "/release_kv_cache_memory"),
        "recovery manages the engine's memory",
    ),
    **dict.fromkeys(
        (
            "/init_weight_transfer_engine",
            "/start_weight_update",
            "/start_draft_weight_update",
            "/update_weights",
            "/finish_weight_update",
            "/weight_checker",
        ),
        "the weights are shared read-only with other engines",
    ),
}


def is_supported_version() -> bool:
    return metadata.version("vllm").split(".")[:2] == SUPPORTED_VERSION.split(".")


def check_version() -> None:
    if not is_supported_version():
        raise UsageError(
            f"vLLM {metadata.version('vllm')} is not supported; "
            f"recovery needs vLLM {SUPPORTED_VERSION}.x"
        )


def endpoint_of(args: argparse.Namespace) -> Endpoint:
    """From vLLM's parsed arguments, or from ours."""
    if args.ssl_keyfile and not args.ssl_certfile:
        raise UsageError("--ssl-keyfile needs --ssl-certfile")
    tls = Tls(
        args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs, args.ssl_cert_reqs, args.ssl_ciphers
    )
    return Endpoint(args.host or "0.0.0.0", args.port, args.uds, tls if tls.certfile else None)


def _server_arguments(command: Sequence[str]) -> list[str] | None:
    """What follows `vllm serve`, which may itself follow an interpreter or a wrapper."""
    for index, word in enumerate(command):
        rest = list(command[index + 1 :])
        if word == _SERVER_MODULE:
            return rest
        if word.rpartition("/")[2] in _CLI_NAMES:
            return rest[1:] if rest[:1] == ["serve"] else None
    return None


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _config_arguments(path: str) -> list[str]:
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read --config {path}: {error}") from error
    if not isinstance(config, dict):
        raise UsageError(f"--config {path} must hold a mapping of flag names to values")
    arguments = []
    for name, value in config.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        else:
            arguments.append(f"--{name}={value}")
    return arguments


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*_TEXT_FLAGS, "config"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--ssl-cert-reqs", type=int, default=0)
    parser.add_argument("--shutdown-timeout", type=int, default=0)
    options.add_flags(parser)
    try:
        return parser.parse_known_args([_with_dashes(word) for word in arguments])[0]
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from error


class VllmPlugin:
    def recognises(self, command: Sequence[str]) -> bool:
        return _server_arguments(command) is not None

    def describe(self, command: Sequence[str]) -> Service:
        allowed = os.environ.get("VLLM_PLUGINS")
        if allowed is not None and "recover" not in allowed.split(","):
            raise UsageError(f"VLLM_PLUGINS={allowed} disables the plugin; add `recover` to it")
        arguments = _server_arguments(command) or []
        args = _parse(arguments)
        if args.config:
            args = _parse(_config_arguments(args.config) + arguments)
        flags = options.given_flags(args)
        if args.shutdown_timeout:
            flags.setdefault("drain_timeout", str(args.shutdown_timeout))
        readiness = frozenset(("/health", "/health_generate", "/ping"))
        return Service(endpoint_of(args), flags, readiness, _REFUSED_ROUTES)

    def environment(self, scratch: Path) -> Mapping[str, str]:
        return {"VLLM_RPC_BASE_PATH": str(scratch), "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"}

    def demo_command(self, model: str, port: int, gpu: bool) -> list[str]:
        command = [sys.executable, "-m", "llm_recover", "serve", "--"]
        command += [sys.executable, "-m", _CLI_NAMES[1], "serve", model]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--max-model-len", "1024", "--max-num-seqs", "8"]
        command += ["--kv-cache-memory-bytes", str(256 << 20)]
        return command if gpu else [*command, "--dtype", "float32"]


PLUGIN = VllmPlugin()
