"""`llm-recover drill`, which takes a command as it stands in a script or a unit file."""

import argparse
import os
import re
from pathlib import PurePath

from llm_recover import options
from llm_recover.cli import engine_command
from llm_recover.drill.main import run_drill
from llm_recover.drill.report import print_json, print_summary

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def drill(words: list[str], about: str | None) -> bool:
    """Whether it passed."""
    parser = engine_command.parser_for("drill", about)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument(
        "--kills", type=_count, default=3, metavar="N", help="How often to kill it. Default: 3."
    )
    parsed = engine_command.parse(parser, words)
    variables, command = _split_variables(parsed.command)
    os.environ.update(variables)
    serve_flags, command = _split_supervisor(command)
    report = run_drill(command, serve_flags, options.given_flags(parsed), parsed.kills)
    if parsed.json:
        print_json(report)
    else:
        print_summary(report)
    return report.passed


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _split_variables(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables and the command in `NAME=value COMMAND`, with or without `env` before it."""
    variables = {}
    rest = command[1:] if PurePath(command[0]).name == "env" else command
    while rest and (match := _ASSIGNMENT.fullmatch(rest[0])):
        name, value = match.groups()
        variables[name] = value
        rest = rest[1:]
    if not variables:
        return {}, command
    return variables, rest


def _split_supervisor(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options and the engine's command in `llm-recover serve OPTIONS -- COMMAND`."""
    if command[1:2] != ["serve"] or PurePath(command[0]).name != "llm-recover":
        return {}, command
    parsed = engine_command.parse(engine_command.parser_for("serve", None), command[2:])
    return options.given_flags(parsed), parsed.command
