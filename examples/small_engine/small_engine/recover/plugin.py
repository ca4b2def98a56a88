"""The command: what the supervisor reads from it, and how it turns recovery on. No torch here."""

import argparse
import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from llm_recover import options
from llm_recover.contract.plugin import Endpoint, EnginePlugin, Service
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.engine.supervision import hand_over_to_supervisor, is_supervised
from llm_recover.errors import UsageError
from small_engine.settings import Parser, SettingsError, read_settings

_MODULE = "small_engine"
_SWITCH = "--enable-recover"


def parser() -> Parser:
    """The engine's flags, and ours."""
    both = Parser()
    recovery = both.add_argument_group("recovery")
    recovery.add_argument(_SWITCH, action="store_true", help="serve with a parked shadow")
    options.add_flags(recovery)
    return both


def activate(args: argparse.Namespace) -> lifeline.Lifeline | None:
    """Join the supervisor that started this process, become one, or stay stock (None)."""
    if is_supervised():
        return lifeline.join(Role.SERVER)
    if options.is_switched_off(os.environ):
        return None
    if args.enable_recover or options.is_on(options.ENABLE_VARIABLE, os.environ):
        hand_over_to_supervisor()
    if options.given_flags(args):
        raise UsageError(f"the --recover-* flags need {_SWITCH}")
    return None


class SmallEnginePlugin(EnginePlugin):
    def recognises(self, command: Sequence[str]) -> bool:
        return _arguments_of(command) is not None

    def check_installation(self) -> str | None:
        return f"small engine on transformers {metadata.version('transformers')}"

    def describe(self, command: Sequence[str]) -> Service:
        try:
            args = parser().parse_args(_arguments_of(command) or [])
        except SettingsError as error:
            raise UsageError(str(error)) from error
        settings = read_settings(args)
        all_but_address = [
            f"{name}={value}"
            for name, value in vars(settings).items()
            if name not in ("host", "port")
        ]
        return Service(
            Endpoint(settings.host, settings.port),
            options.given_flags(args),
            readiness_routes=frozenset(["/health"]),
            engine_arguments=all_but_address,
            kv_tokens=("/v1/models", r'"kv_cache_tokens":(\d+)'),
        )

    def environment(self, scratch: Path, own_network: bool) -> Mapping[str, str]:
        return {"GLOO_SOCKET_IFNAME": "lo"}  # its process group has no other member

    def demo_command(self, model: str, port: int, gpu: bool) -> list[str]:
        drill = f"llm-recover drill -- python -m {_MODULE} seeded:16MiB"
        raise UsageError(f"the demo is a chat, and the small engine only completes; try `{drill}`")


def _arguments_of(command: Sequence[str]) -> Sequence[str] | None:
    """What follows `-m small_engine`."""
    for index in range(len(command)):
        if list(command[index : index + 2]) == ["-m", _MODULE]:
            return command[index + 2 :]
    return None


PLUGIN = SmallEnginePlugin()
