"""A replica's status, for people and for programs."""

import msgspec

from llm_recover.console import print_table, printable
from llm_recover.engine.control import Status
from llm_recover.units import format_bytes

_SHOWN_RECOVERIES = 10


def print_json(status: Status) -> None:
    print(msgspec.json.encode(msgspec.structs.asdict(status)).decode())


def print_tables(status: Status) -> None:
    print(f"{printable(status.address)} is {status.state} (supervisor pid {status.pid})")
    gms = status.gms
    print(f"GMS (pid {gms.pid or 'unknown'}) holds {format_bytes(gms.committed_bytes)}")
    if status.snapshot:
        print(f"Snapshot: {printable(status.snapshot.path or status.snapshot.state)}")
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
            ["cause", "path", "took", "reason"],
            [
                [recovery.cause, recovery.path, f"{recovery.seconds:.3f} s", recovery.reason]
                for recovery in status.recoveries[-_SHOWN_RECOVERIES:]
            ],
        )
    for alert in status.alerts:
        print(f"\nALERT: {printable(alert)}")
