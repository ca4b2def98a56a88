"""The checks. Each is a program that prints a JSON object as its last line.

The weightiest come first, and the one that is likeliest to leave the driver stuck comes last.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class Check:
    name: str
    command: Sequence[str]
    seconds: float  # its deadline
    case: str | None = None

    @property
    def title(self) -> str:
        return f"{self.name} {self.case}" if self.case else self.name


def all_checks(kit: Path, model: str, sizes: Sequence[str]) -> list[Check]:
    # In float32 a near tie is so rare that every token of every answer gets compared.
    engine = [sys.executable, "-m", "small_engine", model, "--device=cuda", "--dtype=float32"]
    drill = [*_PYTHON, "llm_recover", "drill", "--json", "--kills=2", "--", *engine]
    suite = _program("suite", str(kit / "suite"))
    checkpoint_test = "tests/device/test_checkpoint.py"
    checks = [
        Check("hardware", _program("hardware"), 90),  # it reads torch from a cold disk
        Check("doctor", [*_PYTHON, "llm_recover", "doctor", "--json"], 40),
        Check("drill", drill, 140),
        Check("suite", [*suite, "tests/device", f"--ignore={checkpoint_test}"], 140),
        Check("late-writes", _program("late_writes", "queued"), 40, "queued"),
        Check("late-writes", _program("late_writes", "running"), 40, "running"),
    ]
    for size in sizes:
        checks += [
            Check("reclaim", _program("reclaim", size), 40, size),
            Check("attach", _program("attach", size), 60, size),
            Check("promote", _program("promote", size, model), 70, size),
        ]
    return [*checks, Check("checkpoint", [*suite, checkpoint_test], 60)]


def _program(name: str, *arguments: str) -> list[str]:
    return [*_PYTHON, f"gpu_kit.programs.{name}", *arguments]
