"""The recorded failures, for people, for programs and for `savings`."""

import csv
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from llm_recover.contract.failures import FailureRecord
from llm_recover.errors import RecoverError, UsageError
from llm_recover.supervisor.state import failure_files, run_dir
from llm_recover.system.console import print_table, printable

_SHOWN_FRAMES = 12


def find(directory: Path | None) -> list[FailureRecord]:
    """The oldest first. Without a directory, those of all replicas that can be found."""
    root = failure_files.default_root()
    if directory is None:
        running = [path.resolve() / failure_files.FOLDER for path in run_dir.registered()]
        folders = [*root.glob("*"), *running]
    elif directory.parent == run_dir.registry() and not directory.is_symlink():
        folders = [root / directory.name]
    elif directory.is_dir():
        folders = [directory / failure_files.FOLDER]
    else:
        raise UsageError(f"{directory} is no directory")
    try:
        if directory and directory.exists():
            next(directory.iterdir(), None)  # `glob` would hide that it is another user's
        records = [record for folder in folders for record in failure_files.read(folder)]
    except OSError as error:
        raise RecoverError(f"cannot read the failures: {error}") from error
    return sorted(records, key=lambda record: record.time)


def print_failures(records: Sequence[FailureRecord]) -> None:
    if not records:
        print("No failure is recorded. A replica with a directory of its own needs --dir.")
        return
    columns = ["time", "replica", "engine", "state", "cause", "requests", "recovery", "reason"]
    print_table(columns, list(map(_row, records)))
    if last := next((record for record in reversed(records) if record.frames), None):
        print(f"\nThe last frames of {last.engine}; --json has all:")
        for frame in last.frames[-_SHOWN_FRAMES:]:
            print(f"  {printable(frame)}")


def print_trace(records: Sequence[FailureRecord]) -> None:
    """For each failure of a serving engine: what a restart would have taken."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["time", "kind", "replica", "gpus", "recovery_seconds"])
    for record in records:
        seconds = max(record.start_seconds or 0, record.recovery_seconds or 0)
        if record.state == "serving" and seconds:
            moment = datetime.fromtimestamp(record.time, UTC).isoformat(timespec="seconds")
            gpus = max(record.gpus, 1)  # a replica on a CPU counts as one
            writer.writerow([moment, record.kind, record.address, gpus, f"{seconds:.2f}"])


def _row(record: FailureRecord) -> list[object]:
    moment = time.strftime("%m-%d %H:%M:%S", time.localtime(record.time))
    recovery = f"{record.path}, {record.recovery_seconds:.3f} s" if record.path else ""
    engine = [record.engine, record.state, _cause(record), record.requests_in_flight]
    return [moment, record.address, *engine, recovery, record.reason]


def _cause(record: FailureRecord) -> str:
    details = {
        "signal": record.signal,
        "exception": record.exception,
        "exit": None if record.exit_status is None else f"exit status {record.exit_status}",
    }
    return ", ".join([details.get(record.kind) or record.kind, *(f"XID {n}" for n in record.xids)])
