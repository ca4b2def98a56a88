"""What every plugin does with a serve command, before and just after the engine parses it."""

import argparse
import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata

from llm_recover import options
from llm_recover.contract.control import Assignment
from llm_recover.contract.hosts import Hosts
from llm_recover.contract.plugin import Endpoint
from llm_recover.contract.roles import Role
from llm_recover.coupling import Coupling, review
from llm_recover.coupling.check import SourceCheck
from llm_recover.coupling.declaration import package_directory, release_of
from llm_recover.engine import lifeline
from llm_recover.engine.spellings import Spellings
from llm_recover.engine.supervision import hand_over_to_supervisor, is_supervised
from llm_recover.errors import UsageError

logger = logging.getLogger(__name__)

_YAML_NULL = "None"  # what an engine makes of a key without a value


@dataclass(frozen=True)
class ServeCommand:
    """How an engine's server is started."""

    name: str
    switch: str  # the flag that turns recovery on
    server_module: str  # run with `python -m`, instead of `ENGINE serve`
    cli_module: str
    allow_list: str  # the variable that restricts the engine's plugins
    coupling: Coupling

    @property
    def distribution(self) -> str:
        return self.coupling.engine

    def server_arguments(self, command: Sequence[str]) -> list[str] | None:
        """What follows `ENGINE serve`, which may itself follow an interpreter or a wrapper."""
        for index, word in enumerate(command):
            rest = list(command[index + 1 :])
            if word == self.server_module:
                return rest
            is_cli = word.rpartition("/")[2] in (self.distribution, self.cli_module)
            if is_cli and rest[:1] == ["serve"]:
                return rest[1:]
        return None

    def read(self, command: Sequence[str], parser: argparse.ArgumentParser) -> argparse.Namespace:
        """Pick `parser`'s flags and ours out of the command and its YAML `--config`.

        The words that remain are in `engine_arguments`.
        """
        self._require_allowed()
        parser.add_argument("--config")
        options.add_flags(parser)
        spellings = Spellings(parser, self._engine_flags())
        arguments = spellings.in_full(self.server_arguments(command) or [])
        parsed = _parse(parser, arguments)
        if parsed.config:
            model = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
            from_file = spellings.from_yaml(parsed.config)
            parsed = _parse(parser, model + from_file + arguments[len(model) :])
        if parsed.ssl_keyfile and not parsed.ssl_certfile:
            raise UsageError("--ssl-keyfile needs --ssl-certfile")
        if parsed.enable_ssl_refresh and not parsed.ssl_certfile:
            raise UsageError("--enable-ssl-refresh needs --ssl-certfile")
        self._warn_of_unreviewed(parsed.engine_arguments)
        return parsed

    def _engine_flags(self) -> set[str]:
        installed = self._version_here()
        releases = [release_of(installed)] if installed else list(self.coupling.releases)
        return {flag for r in releases for flag in review.recorded(self.coupling, r).flags}

    def check_source(self) -> None:
        """For `Service.check_engine`."""
        if installed := self._version_here():
            self._require_names(installed)

    def _version_here(self) -> str | None:
        try:
            return self._supported_version()
        except (metadata.PackageNotFoundError, UsageError):
            return None  # the command's engine may be another environment's, and checks its own

    def _warn_of_unreviewed(self, engine_arguments: Sequence[str]) -> None:
        installed = self._version_here()
        if installed is None:
            return
        reviewed = review.recorded(self.coupling, release_of(installed))
        for flag in reviewed.unreviewed_flags(engine_arguments):
            logger.warning(
                "%s has not been reviewed for use with recovery; try it with `llm-recover drill`",
                flag,
            )

    def _require_names(self, installed: str) -> None:
        if missing := _missing_names(self.coupling, installed):
            reviewed = review.recorded(self.coupling, release_of(installed))
            raise UsageError(
                f"{self.name} {installed} lacks {', '.join(missing)}, which recovery uses; "
                f"install an unmodified {self.name} {reviewed.version}"
            )

    def wants_hooks(self) -> bool:
        """False in offline use and benchmarks. Raises if recovery is asked of another version."""
        if self.server_arguments(sys.orig_argv) is None and not is_supervised():
            return False
        switch_flag = self.switch.split()[0]
        flagged = any(word.partition("=")[0] == switch_flag for word in sys.argv)
        try:
            self._supported_version()
        except UsageError:
            if flagged or is_supervised() or _variable_is_on():
                raise
            return False
        return True

    def check_installation(self) -> str | None:
        try:
            installed = self._supported_version()
        except metadata.PackageNotFoundError:
            return None
        self._require_allowed()
        self._require_names(installed)
        return f"{self.name} {installed}"

    def _supported_version(self) -> str:
        installed = metadata.version(self.distribution)
        if release_of(installed) not in self.coupling.releases:
            supported = " or ".join(f"{release}.x" for release in self.coupling.releases)
            raise UsageError(
                f"{self.name} {installed} is not supported; recovery needs {self.name} {supported}"
            )
        return installed

    def _require_allowed(self) -> None:
        allowed = os.environ.get(self.allow_list)
        if allowed is not None and "recover" not in map(str.strip, allowed.split(",")):
            raise UsageError(f"{self.allow_list}={allowed} omits the plugin; add `recover` to it")

    def activate(
        self,
        args: argparse.Namespace,
        switched_on: bool,
        check: Callable[[argparse.Namespace], None],
        endpoint_of: Callable[[argparse.Namespace], Endpoint],
        role: Role = Role.SERVER,
        hosts_of: Callable[[argparse.Namespace], Hosts | None] = lambda _: None,
    ) -> Assignment | None:
        """Act on the engine's parsed flags: run as stock, become the supervisor, or join it."""
        if options.is_switched_off(os.environ) and not is_supervised():
            return None
        if not (is_supervised() or switched_on or _variable_is_on()):
            if set(options.given_flags(args).values()) - {_YAML_NULL}:
                raise UsageError(f"the --recover-* flags need {self.switch}")
            return None
        check(args)
        if not is_supervised():
            hand_over_to_supervisor()
        assignment = lifeline.join(role).assignment
        if endpoint_of(args) != assignment.endpoint:
            raise UsageError(
                f"{self.name} reads its address as {endpoint_of(args)}, but we listen on "
                f"{assignment.endpoint}; write the address and TLS flags out in full"
            )
        hosts = hosts_of(args)
        if (hosts and hosts.seat) != (assignment.rendezvous and assignment.rendezvous.seat):
            raise UsageError(
                f"{self.name} reads its place among the hosts otherwise than we do; "
                "write the flags for that out in full"
            )
        # The gateway ends TLS.
        args.ssl_certfile = None
        args.ssl_keyfile = None
        args.ssl_ca_certs = None
        args.enable_ssl_refresh = False
        return assignment


@functools.cache
def _missing_names(coupling: Coupling, version: str) -> list[str]:
    check = SourceCheck(coupling, package_directory(coupling.engine), version)
    return check.missing() + review.recorded(coupling, check.release).left_to_a_base(check)


def peek(flag: str, engine_arguments: Sequence[str]) -> str | None:
    """The value of a flag that stays among the engine's arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, nargs="?", dest="value")
    value: str | None = parser.parse_known_args(engine_arguments)[0].value
    return value


def peek_all(
    parser: argparse.ArgumentParser, engine_arguments: Sequence[str]
) -> argparse.Namespace:
    """The same for all of `parser`'s flags."""
    return _parse(parser, list(engine_arguments))


def light_parser(*text_flags: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in (*text_flags, "--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs"):
        parser.add_argument(flag)
    return parser


def _variable_is_on() -> bool:
    return options.is_on(options.ENABLE_VARIABLE, os.environ)


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    try:
        parsed, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from error
    parsed.engine_arguments = tuple(rest)
    return parsed
