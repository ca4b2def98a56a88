"""The checks. Each is a program that prints a JSON object as its last line.

The most important come first, and the one that is likeliest to leave the driver stuck comes last.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class KitCheck:
    name: str
    command: Sequence[str]
    seconds: float  # its deadline
    case: str | None = None  # tells apart the checks of one name, as by their size

    @property
    def title(self) -> str:
        return f"{self.name} {self.case}" if self.case else self.name


def all_checks(kit: Path, model: str, sizes: Sequence[str]) -> list[KitCheck]:
    # In float32 a near tie is so rare that every token of every answer gets compared.
    engine = [sys.executable, "-m", "small_engine", model, "--device=cuda", "--dtype=float32"]
    drill = [*_PYTHON, "llm_recover", "drill", "--json", "--kills=2", "--", *engine]
    suite = _program("suite", str(kit / "suite"))
    checkpoint_test = "tests/device/test_checkpoint.py"
    fence_test = "tests/device/test_fence.py"  # it only runs `late-writes`
    others = [f"--ignore={checkpoint_test}", f"--ignore={fence_test}"]
    checks = [
        KitCheck("hardware", _program("hardware"), 90),  # it reads torch from a cold disk
        KitCheck("doctor", [*_PYTHON, "llm_recover", "doctor", "--json"], 40),
        KitCheck("drill", drill, 140),
        KitCheck("suite", [*suite, "tests/device", *others], 140),
        KitCheck("late-writes", _program("late_writes", "queued"), 40, "queued"),
        KitCheck("late-writes", _program("late_writes", "running"), 40, "running"),
    ]
    for size in sizes:
        checks += [
            KitCheck("reclaim", _program("reclaim", size), 40, size),
            KitCheck("attach", _program("attach", size), 60, size),
            KitCheck("promote", _program("promote", size, model), 70, size),
        ]
    return [*checks, KitCheck("checkpoint", [*suite, checkpoint_test], 60)]


def _program(name: str, *arguments: str) -> list[str]:
    return [*_PYTHON, f"gpu_kit.programs.{name}", *arguments]
