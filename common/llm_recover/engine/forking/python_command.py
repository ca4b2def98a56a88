"""The command of a Python program, taken apart so that a running interpreter can carry it out."""

import os
import runpy
import shutil
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_FLAGS_WITH_VALUE = ("-W", "-X")
_LONGEST_SHEBANG = 256


@dataclass(frozen=True)
class PythonCommand:
    interpreter: list[str]  # with its flags
    program: list[str]  # a script, `-m MODULE` or `-c CODE`, and then its arguments

    @property
    def words(self) -> list[str]:
        return [*self.interpreter, *self.program]

    def first_on_path(self) -> list[str]:
        """What Python puts before `sys.path` for this program."""
        match self.program[0]:
            case "-c":
                return [""]
            case "-m":
                return [str(Path.cwd())]
            case script:
                return [str(Path(script).resolve().parent)]

    def run(self) -> None:
        """As `__main__`."""
        sys.orig_argv = self.words
        main = types.ModuleType("__main__")
        sys.modules["__main__"] = main
        match self.program:
            case ["-c", code, *arguments]:
                sys.argv = ["-c", *arguments]
                exec(code, vars(main))
            case ["-m", module, *arguments]:
                sys.argv = ["-m", *arguments]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case _:
                sys.argv = list(self.program)
                runpy.run_path(self.program[0], run_name="__main__")


def parse(command: Sequence[str], search_path: str | None = None) -> PythonCommand | None:
    """None unless it is `python [FLAGS] PROGRAM`, or a script whose first line names Python."""
    words = list(command)
    if not _is_python(words[0]):
        script = shutil.which(words[0], path=search_path)
        if script is None:
            return None
        words = [*_shebang(Path(script)), script, *words[1:]]
    if not _is_python(words[0]):
        return None
    start = 1
    while start < len(words) and words[start].startswith("-") and words[start] not in ("-m", "-c"):
        if words[start].startswith(("-m", "-c")):  # joined to its value
            return None
        start += 2 if words[start] in _FLAGS_WITH_VALUE else 1
    return PythonCommand(words[:start], words[start:]) if words[start:] else None


def _is_python(word: str) -> bool:
    return Path(word).name.startswith("python")


def _shebang(script: Path) -> list[str]:
    if not os.access(script, os.R_OK):
        return []
    with script.open("rb") as file:
        line = os.fsdecode(file.readline(_LONGEST_SHEBANG))
    return line.removeprefix("#!").split() if line.startswith("#!") else []
