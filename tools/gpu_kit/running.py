"""Runs one check under its deadline, and ends every process that it started."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gpu_kit.checks import KitCheck
from gpu_kit.programs import EXIT_DOES_NOT_FIT, EXIT_SKIPPED
from gpu_kit.report import Outcome, Status
from llm_recover.supervisor.orphans import adopt_orphans

_STATUSES: dict[int, Status] = {
    0: "passed",
    EXIT_SKIPPED: "skipped",
    EXIT_DOES_NOT_FIT: "does not fit",
}
_KEPT_CHARACTERS = 100_000
_EXIT_SECONDS = 10  # a process that is stuck in the driver may never go


def run_check(check: KitCheck, deadline: float) -> Outcome:
    adopt_orphans()
    began = time.monotonic()
    # A short name, since sockets go there.
    with tempfile.TemporaryDirectory(prefix="kit", ignore_cleanup_errors=True) as scratch:
        # Not pipes, which a stuck process would keep open.
        stdout_file = Path(scratch, "stdout")
        stderr_file = Path(scratch, "stderr")
        with stdout_file.open("wb") as out, stderr_file.open("wb") as err:
            process = subprocess.Popen(
                check.command,
                env=_environment(scratch),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            exit_status = process.wait(deadline)
        except subprocess.TimeoutExpired:
            exit_status = None
        finally:
            _end_descendants()
        stdout = stdout_file.read_text(errors="replace")
        stderr = stderr_file.read_text(errors="replace")
    outcome = _outcome_of(exit_status, stdout, stderr, deadline)
    outcome.seconds = round(time.monotonic() - began, 1)
    return outcome


def _environment(scratch: str) -> dict[str, str]:
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("LLM_RECOVER")
    }
    return inherited | {"TMPDIR": scratch, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def _end_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, _EXIT_SECONDS)


def _outcome_of(exit_status: int | None, stdout: str, stderr: str, deadline: float) -> Outcome:
    output = (stdout + stderr)[-_KEPT_CHARACTERS:]
    if exit_status is None:
        return Outcome("timed out", reason=f"it had {deadline:.0f} s", output=output)
    result = _last_object(stdout)
    status = _STATUSES.get(exit_status, "failed")
    if status == "passed" and result is not None:
        return Outcome(status, result=result)
    if status in ("skipped", "does not fit"):
        return Outcome(status, reason=_last_line(stderr))
    reason = _last_line(stderr) or f"its exit status was {exit_status}"
    return Outcome("failed", reason=reason, result=result, output=output)


def _last_object(stdout: str) -> dict[str, Any] | None:
    with suppress(json.JSONDecodeError):
        found = json.loads(_last_line(stdout))
        if isinstance(found, dict):
            return found
    return None


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
