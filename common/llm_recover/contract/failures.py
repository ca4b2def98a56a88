"""Why an engine failed, as files keep it and `failures --json` prints it. It quotes no request."""

from typing import Literal

from msgspec import Struct

FORMAT = 1

Kind = Literal["out-of-memory", "signal", "exception", "hang", "exit", "device"]


class FailureRecord(Struct, kw_only=True):
    format: int = FORMAT
    time: float  # Unix time
    address: str  # the replica's
    engine: str
    state: Literal["starting", "parked", "serving"]
    kind: Kind
    reason: str
    signal: str | None = None  # the name of the one that ended its first process
    exit_status: int | None = None  # that process's, if it exited by itself
    exception: str | None = None  # its type
    frames: list[str] = []  # of that exception, or of the stacks at a hang or a crash
    xids: list[int] = []  # those that the replica's GPUs reported around that time
    requests_in_flight: int = 0
    gpus: int = 0
    start_seconds: float | None = None  # what the replica's start from its files took
    recovery_seconds: float | None = None  # for an engine that served, once another does
    path: str | None = None
