"""What the supervisor needs to know about an engine, without importing it."""

import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from llm_recover.contract import flags as engine_flags
from llm_recover.contract.communicators import Communicators
from llm_recover.contract.flags import FlagKinds, Identity
from llm_recover.contract.hosts import Hosts, address_of
from llm_recover.errors import UsageError

ENTRY_POINT_GROUP = "llm_recover.engines"
_UVICORN_IDLE_SECONDS = 5


class Tls(Struct, frozen=True):
    certfile: str
    keyfile: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = 0
    ciphers: str | None = None
    key_password: str | None = None
    is_renewed: bool = False  # when its files change

    def __repr__(self) -> str:
        return f"Tls({self.certfile!r})"  # without the password


class Endpoint(Struct, frozen=True):
    """Where the stock engine would have listened. The gateway listens there instead."""

    host: str
    port: int
    unix_path: str | None = None
    tls: Tls | None = None
    ipv6_only: bool = False  # or else an IPv6 socket follows the system's default

    def __str__(self) -> str:
        if self.unix_path:
            return f"unix:{self.unix_path}"
        return f"{'https' if self.tls else 'http'}://{address_of(self.host, self.port)}"


@dataclass(frozen=True)
class Service:
    """What an engine command asks for."""

    endpoint: Endpoint
    flags: Mapping[str, str] = field(default_factory=dict)  # our options, as typed
    readiness_routes: frozenset[str] = frozenset()
    refused_routes: Mapping[str, str] = field(default_factory=dict)  # path to reason
    # The words that shape an engine: all but its address, our options and the flag that turns us on
    engine_arguments: Sequence[str] = ()
    config_file: str | None = None  # as it follows --config
    hub_token: str | None = field(default=None, repr=False)  # if the command has one
    may_guard_metrics: bool = False  # code of the user's stands before the engine's /metrics
    root_path: str = ""  # a prefix that clients may put before every route
    idle_seconds: float = _UVICORN_IDLE_SECONDS  # until an idle connection is closed
    # Where a request may be sent again though its method is not idempotent. One to a route of
    # `resume.frames.RESUMABLE_ROUTES` always may, unless the server `runs_tools` for it.
    repeatable_routes: Container[str] = ()
    runs_tools: bool = False
    # These act on running requests, as an abort does, and so go behind those that are resumed.
    steering_routes: Container[str] = ()
    describing_routes: Sequence[str] = ()  # their last answers to GET are given in a recovery
    peer_flag: str | None = None  # the one with which other servers connect to the engine itself
    queue_gauge: str | None = None  # the engine's metric for waiting requests
    # For `drill`: whether the command takes `--api-key`, and where the server tells its KV cache's
    # size in tokens, as a route and a pattern whose group finds that in the reply.
    takes_api_key: bool = False
    kv_tokens: tuple[str, str] | None = None
    # For `check`: the module that gives an `Inspection` of the command, with the engine imported.
    inspector: str | None = None
    hosts: Hosts | None = None  # if the replica has several
    # What the engines' parent imports for them, libraries first. Without any there is no parent.
    modules_to_import: Sequence[str] = ()
    # A snapshot serves a copy of the model in another folder only if this is not None: the served
    # name must not be the path. It holds the words in a path by which the engine picks settings.
    hints_in_paths: Sequence[str] | None = None
    communicators: Communicators = field(default_factory=Communicators)  # for several GPUs
    # The checks of the installed engine that take time. A start from a snapshot leaves them out,
    # since the same files passed them before its capture.
    check_engine: Callable[[], None] = lambda: None
    distribution: str | None = None  # the engine's package
    flag_kinds: FlagKinds = field(default_factory=FlagKinds)  # for `reload`

    def identity_in(self, environment: Mapping[str, str]) -> Identity:
        values = engine_flags.values_by_flag(self.engine_arguments)
        key = environment.get(self.flag_kinds.key_variable or "")
        model = engine_flags.model_in(self.engine_arguments)
        keys = values.get(engine_flags.KEY_FLAG) or ([key] if key else [])
        return Identity(keys, values.get(engine_flags.NAME_FLAG) or ([model] if model else []))

    def communicators_for(self, on_several_gpus: bool) -> Communicators:
        """What every engine gets. Raises `UsageError` if the user has asked for otherwise."""
        if not on_several_gpus:
            return Communicators()
        self.communicators.require_no_conflict(os.environ)
        return self.communicators

    def check_snapshots(self, are_on: bool) -> None:
        obstacle = "several hosts" if self.hosts else self.peer_flag
        if are_on and obstacle:
            raise UsageError(
                f"snapshots cannot be combined with {obstacle}: a clone has a network of its "
                "own, where no peer reaches it; go without snapshot-dir"
            )


def idle_seconds(variable: str) -> int:
    """For `Service`, from the engine's own variable."""
    value = os.environ.get(variable, "").strip() or str(_UVICORN_IDLE_SECONDS)
    if not value.isdecimal():
        raise UsageError(f"{variable} must be a whole number of seconds, not {value!r}")
    return max(int(value), 1)  # a connection must have time to send its first request


class EnginePlugin(Protocol):
    def recognises(self, command: Sequence[str]) -> bool:
        """Whether `command` starts this engine's server."""

    def check_installation(self) -> str | None:
        """The engine's name and version, if it is installed. Raises if it cannot be protected."""

    def describe(self, command: Sequence[str]) -> Service:
        """Read the command's flags. Raises `UsageError` for what cannot work."""

    def environment(self, scratch: Path, own_network: bool) -> Mapping[str, str]:
        """Variables for one engine, whose sockets belong in its own directory `scratch`.

        With `own_network` its processes must talk to each other on the loopback address.
        """

    def demo_command(self, model: str, port: int, gpu: bool) -> list[str]:
        """The serve command for a small server."""


def installed_plugins() -> dict[str, EnginePlugin]:
    return {entry.name: entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP)}


def plugin_for(command: Sequence[str]) -> EnginePlugin:
    plugins = installed_plugins()
    for plugin in plugins.values():
        if plugin.recognises(command):
            return plugin
    if dynamo := next((word for word in command if word.startswith("dynamo.")), None):
        raise UsageError(
            f"{dynamo} has no HTTP server for the gateway to stand before; run the engine's own "
            "serve command, with the same flags but for Dynamo's"
        )
    raise UsageError(
        f"{' '.join(command[:2])!r} is not the serve command of a supported engine "
        f"({', '.join(sorted(plugins))}); for example: llm-recover serve -- vllm serve MODEL"
    )
