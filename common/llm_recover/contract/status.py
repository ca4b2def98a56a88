"""What a replica tells its operator."""

from typing import Literal

from msgspec import Struct

from llm_recover.contract.plans import Source
from llm_recover.system.wire import Message


class EngineStatus(Struct):
    id: str
    state: Literal["starting", "serving", "parked"]
    started_from: Source
    pids: list[int]
    start_seconds: float | None


class GmsStatus(Struct):
    pid: int | None
    committed_bytes: int


class SnapshotStatus(Struct):
    state: Literal["none", "capturing", "ready"]
    path: str | None
    captured_bytes: int  # the progress of a capture
    expected_bytes: int


class Recovery(Struct):
    cause: str
    path: str
    seconds: float
    phases: dict[str, float]
    reason: str
    ended_at: float = 0  # Unix time
    kept_tokens: int = 0  # of the KV cache
    why_none_kept: str | None = None


class HostStatus(Struct):
    name: str
    state: Literal["leading", "following", "leaving", "silent", "absent"]
    machine: str | None = None  # what it calls itself
    pid: int | None = None  # its supervisor's; all ids are as that sees them
    gms: GmsStatus | None = None
    parts: dict[str, list[int]] = {}  # the processes that each engine has there


class Versions(Struct):
    llm_recover: str
    engine: str | None  # with its name; None until that is known
    installed_llm_recover: str | None = None  # what a new engine would get
    installed_engine: str | None = None


class ShadowCost(Struct):
    """Sizes are in bytes. Those of a GPU are of the one that has the most, and 0 on a CPU."""

    host_bytes: int  # the share of its processes' heaps, as the last shadow parked
    gpu_bytes: int  # one shadow's budget
    kv_bytes: int
    kv_given_up_bytes: int  # for all shadows


class Status(Message):
    state: Literal["starting", "serving", "recovering", "stopping"]
    address: str
    pid: int
    engines: list[EngineStatus]
    gms: GmsStatus
    recoveries: list[Recovery]
    alerts: list[str]
    snapshot: SnapshotStatus | None  # None while snapshots are off
    devices: tuple[str, ...] = ()  # the UUIDs of its GPUs, or "host"
    loader_reason: str | None = None  # why shadows run the ordinary loader; None if they rebuild
    canary_tolerance: float | None = None
    changed_inputs: tuple[str, ...] = ()  # how the originals differ from what the replica serves
    waiting_for: str | None = None  # why it does not yet serve with all its protection
    hosts: tuple[HostStatus, ...] = ()  # if there are several; the fields above are of this one
    versions: Versions | None = None  # None from a replica of a release that cannot reload
    shadow_cost: ShadowCost | None = None
