"""A replica's status, for people and for programs."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from llm_recover.contract.status import (
    EngineStatus,
    HostStatus,
    Recovery,
    ShadowCost,
    Status,
    Versions,
)
from llm_recover.supervisor.client import NotRunningError, get_status
from llm_recover.system.console import print_table, printable
from llm_recover.system.units import format_bytes

_SHOWN_RECOVERIES = 10
_SHOWN_CHANGES = 5
_WATCH_INTERVAL_SECONDS = 0.5
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def print_changes(directory: Path, as_json: bool) -> None:
    """Until the replica ends."""
    shown = None
    status = get_status(directory)
    while True:
        if status != shown:
            if not as_json:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
            print_status(status, as_json)
            sys.stdout.flush()
            shown = status
        time.sleep(_WATCH_INTERVAL_SECONDS)
        try:
            status = get_status(directory)
        except NotRunningError:
            print("The replica has ended.", file=sys.stderr)
            return


def print_status(status: Status, as_json: bool) -> None:
    if as_json:
        fields = msgspec.structs.asdict(status)  # leaves out the message's `type`
        print(msgspec.json.encode(fields).decode())
    else:
        print_tables(status)


def print_tables(status: Status) -> None:
    print(f"{printable(status.address)} is {status.state} (supervisor pid {status.pid})")
    if status.waiting_for:
        print(f"Waiting: {printable(status.waiting_for)}")
    gms = status.gms
    print(f"GMS (pid {gms.pid or 'unknown'}) holds {format_bytes(gms.committed_bytes)}")
    if status.versions:
        print(f"Versions: {printable(_describe_versions(status.versions))}")
    if cost := status.shadow_cost:
        _print_shadow_cost(cost)
    if status.snapshot:
        print(f"Snapshot: {printable(status.snapshot.path or status.snapshot.state)}")
    if status.loader_reason:
        print(f"Shadows run the loader in host memory: {printable(status.loader_reason)}")
    if status.changed_inputs:
        _print_changed_inputs(status.changed_inputs)
    print()
    engines = [_engine_row(engine) for engine in status.engines]
    print_table(["engine", "state", "started from", "start took", "pids"], engines)
    if status.hosts:
        print()
        hosts = [_host_row(host) for host in status.hosts]
        print_table(["host", "state", "machine", "supervisor", "GMS holds", "pids"], hosts)
    if status.recoveries:
        print()
        latest = [_recovery_row(recovery) for recovery in status.recoveries[-_SHOWN_RECOVERIES:]]
        print_table(["ended at", "cause", "path", "took", "kept tokens", "reason"], latest)
        if why := status.recoveries[-1].why_none_kept:
            print(f"The last one kept none of the KV cache: {printable(why)}")
    for alert in status.alerts:
        print(f"\nALERT: {printable(alert)}")


def _describe_versions(versions: Versions) -> str:
    running = ", ".join(filter(None, [f"llm-recover {versions.llm_recover}", versions.engine]))
    installed = [f"llm-recover {versions.installed_llm_recover}", versions.installed_engine]
    installed_text = ", ".join(filter(None, installed))
    is_same = versions.installed_llm_recover is None or installed_text == running
    return running if is_same else f"{running} (installed by now: {installed_text})"


def _print_shadow_cost(cost: ShadowCost) -> None:
    if cost.host_bytes:
        print(f"A shadow takes {format_bytes(cost.host_bytes)} of host memory")
    if cost.gpu_bytes:
        share = cost.kv_given_up_bytes / max(cost.kv_bytes + cost.kv_given_up_bytes, 1)
        print(
            f"On each GPU a shadow may take {format_bytes(cost.gpu_bytes)}, and the KV cache has "
            f"given up {format_bytes(cost.kv_given_up_bytes)} ({share:.1%})"
        )


def _print_changed_inputs(changes: Sequence[str]) -> None:
    print("The files on disk have moved on; `llm-recover reload` would take them up:")
    for change in changes[:_SHOWN_CHANGES]:
        print(f"  {printable(change)}")
    if len(changes) > _SHOWN_CHANGES:
        print(f"  and {len(changes) - _SHOWN_CHANGES} more")


def _engine_row(engine: EngineStatus) -> list[str]:
    start_took = "" if engine.start_seconds is None else f"{engine.start_seconds:.1f} s"
    pids = " ".join(map(str, engine.pids))
    return [engine.id, engine.state, engine.started_from, start_took, pids]


def _host_row(host: HostStatus) -> list[str]:
    weights = format_bytes(host.gms.committed_bytes) if host.gms else ""
    parts = "; ".join(f"{name}: {' '.join(map(str, pids))}" for name, pids in host.parts.items())
    return [host.name, host.state, host.machine or "", str(host.pid or ""), weights, parts]


def _recovery_row(recovery: Recovery) -> list[str]:
    ended_at = time.strftime("%m-%d %H:%M:%S", time.localtime(recovery.ended_at))
    took = f"{recovery.seconds:.3f} s"
    kept = str(recovery.kept_tokens)
    return [ended_at, recovery.cause, recovery.path, took, kept, recovery.reason]
