"""A replica that a command runs for its own purposes, with its output kept out of sight."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llm_recover.engine.control import Status
from llm_recover.errors import RecoverError
from llm_recover.supervisor.client import NotRunningError, get_status

_TIMEOUT_SECONDS = 4 * 3600
_SHOWN_LINES = 60


@dataclass(frozen=True)
class BackgroundReplica:
    process: subprocess.Popen[bytes]
    directory: Path

    def statuses(self, activity: str) -> Iterator[Status]:
        """A few each second. Raises once the replica has ended or raised an alert."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.25)
            try:
                status = get_status(self.directory)
            except NotRunningError:
                continue
            if status.alerts:
                break
            yield status
        output = (self.directory / "output").read_text(errors="replace").splitlines()
        raise RecoverError(
            "\n".join([f"{activity} failed. Its last output:", *output[-_SHOWN_LINES:]])
        )


@contextmanager
def in_background(
    flags: Sequence[str], command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[BackgroundReplica]:
    with tempfile.TemporaryDirectory(prefix="llm-recover-") as name:
        serve = [sys.executable, "-P", "-m", "llm_recover", "serve", *flags, "--dir", name]
        with (Path(name) / "output").open("wb") as output:
            process = subprocess.Popen(
                [*serve, "--", *command], env=environment, stdout=output, stderr=output
            )
        try:
            yield BackgroundReplica(process, Path(name))
        finally:
            process.terminate()
            process.wait()
