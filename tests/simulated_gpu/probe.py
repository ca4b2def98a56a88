"""Runs Python statements, one at a time, in a process that uses the simulated GPU."""

import ast
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

# Answers on a copy of stdout, so that whatever the code prints cannot be mistaken for an answer.
_INTERPRETER = """
import ast, os, sys, traceback
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
names = {}
for line in sys.stdin:
    try:
        body = ast.parse(ast.literal_eval(line)).body
        last = body.pop().value if isinstance(body[-1], ast.Expr) else None
        exec(compile(ast.Module(body, []), "<probe>", "exec"), names)
        answer = True, last and eval(compile(ast.Expression(last), "<probe>", "eval"), names)
    except Exception:
        answer = False, traceback.format_exc()
    print(repr(answer), file=answers, flush=True)
os._exit(0)
"""


class ProbeError(Exception):
    """The code raised an exception, or the process died."""


class Probe:
    def __init__(
        self, env: Mapping[str, str], pass_fds: Sequence[int] = (), wrapper: Sequence[str] = ()
    ) -> None:
        self._process = subprocess.Popen(
            [*wrapper, sys.executable, "-c", _INTERPRETER],
            env={**os.environ, **env},
            pass_fds=pass_fds,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid

    def __call__(self, code: str) -> Any:
        """Runs the code. Returns its final expression, which must have a literal value."""
        assert self._process.stdin
        assert self._process.stdout
        print(repr(code), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise ProbeError(f"The process ended with status {self._process.wait()}")
        succeeded, value = ast.literal_eval(answer)
        if not succeeded:
            raise ProbeError(value)
        return value

    def kill(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            pipe.close()
