"""An operator's production command, made safe to run beside the replica that it belongs to."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_recover import options
from llm_recover.contract.plugin import Service, plugin_for
from llm_recover.errors import UsageError
from llm_recover.servers.background import free_port, usable_gpus
from llm_recover.servers.client import CompletionClient
from llm_recover.supervisor.client import running_replicas

# What a live replica may be using. The drill has its own directory and GMS, and no snapshots.
_SHARED_OPTIONS = ("dir", "gms_socket", "snapshot_dir")
_SHARED_VARIABLES = (*map(options.variable_of, _SHARED_OPTIONS), "PROMETHEUS_MULTIPROC_DIR")


@dataclass(frozen=True)
class DrillCommand:
    words: Sequence[str]
    service: Service
    flags: Mapping[str, str]  # for the supervisor
    options: options.Options
    environment: Mapping[str, str]
    client: CompletionClient
    gpus: Sequence[str]  # those that it may use

    @property
    def stock_environment(self) -> Mapping[str, str]:
        return {**self.environment, options.ENABLE_VARIABLE: "0"}


def prepare(
    command: Sequence[str],
    serve_flags: Mapping[str, str],
    drill_flags: Mapping[str, str],
    scratch: Path,
) -> DrillCommand:
    """`serve_flags` come from an `llm-recover serve` around the command. `drill_flags` win."""
    if options.is_switched_off(os.environ):
        raise UsageError(f"{options.ENABLE_VARIABLE}=0 turns recovery off; unset it for a drill")
    plugin = plugin_for(command)
    service = plugin.describe(command)
    service.check_engine()
    if service.hosts:
        raise UsageError(
            "a drill runs on one host; over several, kill a worker yourself, or run "
            "`llm-recover failover`"
        )
    for name in ("dir", "gms_socket"):
        if name in drill_flags:
            raise UsageError(f"a drill uses a --{name.replace('_', '-')} of its own")
    if gpus := usable_gpus():
        _require_unused(gpus)
    port = free_port()
    api_key = secrets.token_hex(16) if service.takes_api_key else None
    words = [*command, *_private_flags(service, port, api_key)]
    moved = plugin.describe(words).endpoint
    if moved.host != "127.0.0.1" or moved.port != port or moved.unix_path:
        raise UsageError(f"the command stays on {moved} when --host and --port are added to it")

    # With a TMPDIR of its own, the drill's replica is hidden from `status` and `failover`.
    environment = {name: text for name, text in os.environ.items() if name not in _SHARED_VARIABLES}
    environment |= {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    unset = dict.fromkeys(_SHARED_OPTIONS, "")
    flags = {**service.flags, **serve_flags, **unset, **drill_flags}
    flags["drain_timeout"] = "1"  # nobody waits for the answers of a drill that is ending
    resolved = options.resolve(flags, environment)
    timeout = resolved.hold_timeout + resolved.hang_timeout
    client = CompletionClient(port, api_key, tls=moved.tls is not None, timeout=timeout)
    return DrillCommand(words, service, flags, resolved, environment, client, gpus)


def _private_flags(service: Service, port: int, api_key: str | None) -> list[str]:
    """To append to the command. An engine takes a flag's last value, even over a --config file."""
    flags = ["--host", "127.0.0.1", "--port", str(port)]
    if service.endpoint.unix_path:
        flags += ["--uds", ""]
    if service.endpoint.tls and service.endpoint.tls.cert_reqs:  # we have no client certificate
        flags += ["--ssl-cert-reqs", "0"]
    if api_key:
        flags += ["--api-key", api_key]
    return flags


def _require_unused(gpus: Sequence[str]) -> None:
    """A second engine could take the memory that a live replica needs for its next promotion."""
    for status in running_replicas().values():
        if shared := [gpu for gpu in gpus if gpu in status.devices]:
            raise UsageError(
                f"the replica on {status.address} is using {', '.join(shared)}; "
                "set CUDA_VISIBLE_DEVICES to GPUs that are free"
            )
