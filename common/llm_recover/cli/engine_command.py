"""The command line of a subcommand that takes our options and an engine's command.

These subcommands parse with argparse, though all others use typer. The engines parse with argparse
and take the same flags, so that `options.add_flags` serves both. Typer would need a second
definition of each flag, and has no switch whose value is optional (`--wait-for-shadow [1|0]`).
"""

import argparse
import os
import signal
import sys
from typing import NoReturn

from llm_recover import options
from llm_recover.errors import UsageError


def parser_for(name: str, about: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"llm-recover {name}",
        usage="%(prog)s [OPTIONS] -- ENGINE COMMAND",
        description=about,
        epilog="Each option of recovery is also a variable: --shadows is LLM_RECOVER_SHADOWS.",
        allow_abbrev=False,
    )
    options.add_flags(parser.add_argument_group("options of recovery"), short=True)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: vllm serve MODEL")
    return parser


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parsed = parser.parse_args(options.with_switch_values(words))
    if parsed.command[:1] == ["--"]:
        del parsed.command[0]
    if not parsed.command:
        parser.error("an engine command is required, such as: -- vllm serve MODEL")
    return parsed


def run_as_stock(command: list[str]) -> NoReturn:
    """This process becomes the engine."""
    print("llm-recover: LLM_RECOVER=0, so the engine runs as stock", file=sys.stderr, flush=True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
