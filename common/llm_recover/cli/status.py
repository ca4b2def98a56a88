"""A replica's status, for people and for programs."""

import sys
import time
from pathlib import Path

import msgspec

from llm_recover.contract.status import Status
from llm_recover.supervisor.client import NotRunningError, get_status
from llm_recover.system.console import print_table, printable
from llm_recover.system.units import format_bytes

_SHOWN_RECOVERIES = 10
_SHOWN_CHANGES = 5
_WATCH_INTERVAL_SECONDS = 0.5
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def print_changes(directory: Path, as_json: bool) -> None:
    """Until the replica ends."""
    shown, status = None, get_status(directory)
    while True:
        if status != shown:
            if not as_json:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
            (print_json if as_json else print_tables)(status)
            sys.stdout.flush()
        time.sleep(_WATCH_INTERVAL_SECONDS)
        try:
            shown, status = status, get_status(directory)
        except NotRunningError:
            print("The replica has ended.", file=sys.stderr)
            return


def print_json(status: Status) -> None:
    print(msgspec.json.encode(msgspec.structs.asdict(status)).decode())


def print_tables(status: Status) -> None:
    print(f"{printable(status.address)} is {status.state} (supervisor pid {status.pid})")
    if status.waiting_for:
        print(f"Waiting: {printable(status.waiting_for)}")
    gms = status.gms
    print(f"GMS (pid {gms.pid or 'unknown'}) holds {format_bytes(gms.committed_bytes)}")
    if status.snapshot:
        print(f"Snapshot: {printable(status.snapshot.path or status.snapshot.state)}")
    if status.loader_reason:
        print(f"Shadows run the loader in host memory: {printable(status.loader_reason)}")
    if status.changed_inputs:
        print("The files on disk have moved on; a restart would take them up:")
        for change in status.changed_inputs[:_SHOWN_CHANGES]:
            print(f"  {printable(change)}")
        if len(status.changed_inputs) > _SHOWN_CHANGES:
            print(f"  and {len(status.changed_inputs) - _SHOWN_CHANGES} more")
    print()
    print_table(
        ["engine", "state", "started from", "start took", "pids"],
        [
            [
                engine.id,
                engine.state,
                engine.started_from,
                "" if engine.start_seconds is None else f"{engine.start_seconds:.1f} s",
                " ".join(map(str, engine.pids)),
            ]
            for engine in status.engines
        ],
    )
    if status.recoveries:
        print()
        print_table(
            ["ended at", "cause", "path", "took", "reason"],
            [
                [
                    time.strftime("%m-%d %H:%M:%S", time.localtime(recovery.ended_at)),
                    recovery.cause,
                    recovery.path,
                    f"{recovery.seconds:.3f} s",
                    recovery.reason,
                ]
                for recovery in status.recoveries[-_SHOWN_RECOVERIES:]
            ],
        )
    for alert in status.alerts:
        print(f"\nALERT: {printable(alert)}")
