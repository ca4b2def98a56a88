"""The report. Its file is whole after every check, however the run ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from gpu_kit.checks import KitCheck

Status = Literal["passed", "skipped", "does not fit", "failed", "timed out", "not run"]

_NO_FAULT: tuple[Status, ...] = ("passed", "skipped", "does not fit")
_MEASUREMENTS = ("attach", "promote", "reclaim", "late-writes")


@dataclass
class Outcome:
    status: Status
    seconds: float = 0
    reason: str | None = None
    result: dict[str, Any] | None = None
    output: str | None = None  # the end of what it printed, if it failed


class KitReport:
    def __init__(self, path: Path, revision: str, checks: Sequence[KitCheck]) -> None:
        self._path = path
        self._revision = revision
        self._checks = checks
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._outcomes = {check.title: Outcome("not run") for check in checks}

    @property
    def passed(self) -> bool:
        return all(outcome.status in _NO_FAULT for outcome in self._outcomes.values())

    def add(self, check: KitCheck, outcome: Outcome) -> None:
        self._outcomes[check.title] = outcome
        self.write()

    def write(self) -> None:
        hardware = self._outcomes.get("hardware")
        contents = {
            "passed": self.passed,
            "revision": self._revision,
            "started": self._started,
            "hardware": hardware.result if hardware else None,
            "seconds": self._times(),
            "checks": {title: asdict(outcome) for title, outcome in self._outcomes.items()},
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.parent / f"{self._path.name}.part"
        draft.write_text(json.dumps(contents, indent=2) + "\n")
        draft.replace(self._path)

    def _times(self) -> dict[str, dict[str | None, float | Status]]:
        """Each measurement's main figure, or why there is none."""
        times: dict[str, dict[str | None, float | Status]] = {}
        for check in self._checks:
            if check.name not in _MEASUREMENTS:
                continue
            outcome = self._outcomes[check.title]
            result = outcome.result if outcome.status == "passed" else None
            figure = result["seconds"] if result else outcome.status
            times.setdefault(check.name, {})[check.case] = figure
        return times
