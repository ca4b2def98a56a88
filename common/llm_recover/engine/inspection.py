"""The part of a plugin's inspector that is the same for every engine.

An inspector is a program. It gets the command as JSON on its input, and a file's name to write to.
"""

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import msgspec

from llm_recover.contract.inspection import Inspection, StepShape
from llm_recover.engine.refusals import RefusalError
from llm_recover.engine.serve_command import ServeCommand
from llm_recover.errors import UsageError


def run(
    serve_command: ServeCommand,
    parse: Callable[[list[str]], argparse.Namespace],
    inspect: Callable[[argparse.Namespace, Inspection], None],
) -> None:
    command = msgspec.json.decode(sys.stdin.buffer.read(), type=list[str])
    found = Inspection()
    try:
        with redirect_stderr(io.StringIO()) as complaints:
            args = parse(serve_command.server_arguments(command) or [])
    except SystemExit:
        complaint = complaints.getvalue().rpartition("error: ")[2].strip()
        found.causes.append(f"{serve_command.name} itself does not take it: {complaint}")
    else:
        inspect(args, found)
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(found))


@contextmanager
def noting_refusals(found: Inspection) -> Iterator[None]:
    try:
        yield
    except RefusalError as refusal:
        found.causes += [f"{cause}. Go without it" for cause in refusal.causes]
    except UsageError as error:
        found.causes.append(str(error))


@contextmanager
def reading_model(name: str, found: Inspection) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the engines and transformers raise all kinds
        reason = str(error).strip().partition("\n")[0]
        found.unchecked.append(f"the model {name}: its configuration cannot be read ({reason})")


def note_missing_files(found: Inspection, *paths: str | None) -> None:
    """A value without a file's suffix may be a template itself, or the name of a built-in one."""
    for path in filter(None, paths):
        if path.endswith((".jinja", ".json", ".py")) and not Path(path).exists():
            found.unchecked.append(f"the file {path}: it is not here")


def never_ran(what: str) -> str:
    return f"{what}: it has never run with recovery; try it with `llm-recover drill`"


def step_shape(text_config: Any, tokens: int, requests: int, tensor_ranks: int) -> StepShape:
    hidden_size = text_config.hidden_size
    intermediate_size = getattr(text_config, "intermediate_size", None)
    if not isinstance(intermediate_size, int):
        intermediate_size = 4 * hidden_size
    share = intermediate_size // tensor_ranks
    return StepShape(tokens, requests, hidden_size, share, text_config.vocab_size)
