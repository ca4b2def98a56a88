"""Writes down each failure of an engine at once, and adds to that what comes to light later."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Literal

from msgspec import structs

from llm_recover.contract.failures import FailureRecord, Kind
from llm_recover.contract.status import Recovery
from llm_recover.memory.host import HOST
from llm_recover.policy import Phase, actions, events
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.witness import signal_name
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.tasks import Tasks
from llm_recover.system import scarcity, tracebacks

logger = logging.getLogger(__name__)

_XID_SECONDS = 10  # before a failure, or after it
_KEPT_XIDS = 100
_KEPT_FRAMES = 100


class Failures:
    """It is shown the policy's events and actions. `devices` gives the replica's."""

    def __init__(self, host: Host, tasks: Tasks, devices: Callable[[], Collection[str]]) -> None:
        self._host = host
        self._tasks = tasks
        self._devices = devices
        self._event: events.Event | None = None  # the one that is being handled
        self._hold: actions.Hold | None = None
        self._xids: deque[tuple[float, int]] = deque(maxlen=_KEPT_XIDS)
        self._latest: FailureRecord | None = None
        self._of_outage: FailureRecord | None = None
        self._start_seconds: float | None = None
        self._turn = asyncio.Lock()

    def hear(self, event: events.Event) -> None:
        self._event = event
        match event:
            case events.Ready(name) if engine := self._host.engines.get(name):
                if engine.started_from == "cold" and not engine.assignment.is_candidate:
                    self._start_seconds = engine.start_seconds
            case events.DeviceFaulted(fault) if fault.xid and fault.device in self._devices():
                self._xids.append((time.time(), fault.xid))
                if self._latest and time.time() < self._latest.time + _XID_SECONDS:
                    self._save(self._latest)

    def see(self, action: actions.Action) -> None:
        event = self._event
        failed = event if isinstance(event, events.Failed) else None
        match action:
            case actions.Hold():
                self._hold = action
            case actions.Kill(name, Phase.SERVING) if hold := self._hold:
                self._hold = None
                if hold.cause != "planned":
                    is_its_own = failed and failed.engine == name
                    own = failed if is_its_own else None
                    self._of_outage = self._note(
                        own or events.Failed(name, hold.reason, hold.cause)
                    )
            case actions.ReportFailure(name, reason):
                if not (self._of_outage and self._of_outage.engine == name):
                    self._note(failed or events.Failed(name, reason))

    def recovered(self, recovery: Recovery) -> None:
        if record := self._of_outage:
            self._of_outage = None
            record.recovery_seconds = recovery.seconds
            record.path = recovery.path
            if recovery.cause == "device":
                record.kind = "device"
            self._save(record)

    def _note(self, failed: events.Failed) -> FailureRecord:
        engine = self._host.engines.get(failed.engine)
        state = _state_of(engine)
        record = FailureRecord(
            time=time.time(),
            address=str(self._host.launcher.service.endpoint),
            engine=failed.engine,
            state=state,
            kind=_kind_of(failed),
            reason=failed.reason.partition("\n")[0],
            exception=failed.symptoms.exception,
            requests_in_flight=self._host.gateway.requests_in_flight if state == "serving" else 0,
            gpus=sum(device != HOST for device in self._devices()),
            start_seconds=self._start_seconds,
        )
        _note_status(record, failed.symptoms.exit_status)
        self._latest = record
        self._save(record)
        if engine:
            self._tasks.spawn(self._add_frames(record, engine, failed.reason))
        return record

    async def _add_frames(self, record: FailureRecord, engine: EngineHandle, report: str) -> None:
        await engine.has_exited.wait()  # only then is its output whole

        def find() -> list[str]:
            found = tracebacks.only_frames(report) or tracebacks.only_frames(engine.last_output)
            return [line.strip() for line in found.splitlines()][-_KEPT_FRAMES:]

        if frames := await asyncio.to_thread(find):
            record.frames = frames
            self._save(record)

    def _save(self, record: FailureRecord) -> None:
        near = {xid for at, xid in self._xids if abs(at - record.time) < _XID_SECONDS}
        record.xids = sorted(near.union(record.xids))
        self._tasks.spawn(self._write(structs.replace(record)))

    async def _write(self, record: FailureRecord) -> None:
        async with self._turn:
            try:
                await scarcity.retry_in_thread(self._host.launcher.run_dir.keep_record, record)
            except OSError as error:
                logger.warning("the failure of %s could not be recorded: %s", record.engine, error)


def _state_of(engine: EngineHandle | None) -> Literal["starting", "parked", "serving"]:
    if engine and engine.has_served:
        return "serving"
    return "parked" if engine and engine.is_ready else "starting"


def _kind_of(failed: events.Failed) -> Kind:
    symptoms = failed.symptoms
    if failed.cause == "device":
        return "device"
    if symptoms.is_out_of_memory:
        return "out-of-memory"
    if (symptoms.exit_status or 0) < 0:  # an exception may be another process's complaint of that
        return "signal"
    if symptoms.exception:
        return "exception"
    return "hang" if failed.cause == "hang" else "exit"


def _note_status(record: FailureRecord, status: int | None) -> None:
    if status is None or status >= 0:
        record.exit_status = status
    else:
        record.signal = signal_name(-status)
