"""The request for a reload, from what the operator has typed."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from llm_recover.contract import control
from llm_recover.errors import UsageError


def request_for(command: Sequence[str], variables: Sequence[str], timeout: float) -> control.Reload:
    words = list(command)
    if words:  # the program that this shell would run, which may be another environment's
        program = shutil.which(words[0])
        words[0] = str(Path(program).absolute()) if program else words[0]
    request = control.Reload(words, dict(map(_variable, variables)), str(Path.cwd()), timeout)
    for text in (*words, *request.variables, *request.variables.values(), request.directory):
        if text.encode(errors="replace").decode() != text:
            raise UsageError("the command, the variables and this directory must be valid UTF-8")
    return request


def _variable(typed: str) -> tuple[str, str]:
    name, equals, value = typed.partition("=")
    if not name:
        raise UsageError("--env takes NAME or NAME=VALUE")
    if not equals and name not in os.environ:
        raise UsageError(f"--env {name} takes its value from this environment, which has none")
    return name, value if equals else os.environ[name]
