"""Answers this host's engines and operators, with the leader's help."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec

from llm_recover.contract import control
from llm_recover.contract.pins import Input, Location
from llm_recover.contract.status import Status
from llm_recover.errors import RecoverError
from llm_recover.supervisor.desk import NOT_OVER_HOSTS, Desk
from llm_recover.supervisor.follower.copies import Copies, OtherCheckpointError
from llm_recover.supervisor.follower.parts import Parts
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.line import LineClosedError
from llm_recover.supervisor.status import alerts_of
from llm_recover.system.waiting import running_timeout

_STATUS_SECONDS = 4


class FollowersDesk(Desk):
    """`give_up` ends the follower."""

    def __init__(self, parts: Parts, give_up: Callable[[RecoverError], None]) -> None:
        self.copies = Copies(parts)
        self._parts = parts
        self._give_up = give_up

    @property
    def host(self) -> Parts:
        return self._parts

    async def status(self) -> Status:
        if not self._parts.front.out_of_touch:
            with suppress(TimeoutError, LineClosedError):
                async with running_timeout(_STATUS_SECONDS):
                    return self._as_seen_here(await self._parts.line.ask(messages.GetStatus()))
        return self._status_without_leader()

    async def hand_over(self, timeout: float) -> Status:
        if reason := self._parts.front.out_of_touch:
            raise RecoverError(reason)
        return self._as_seen_here(await self._parts.line.ask(messages.FailOver(timeout)))

    def reload(self, request: control.Reload) -> NoReturn:
        raise RecoverError(NOT_OVER_HOSTS)

    async def locate(self, source: Input, engine: str) -> Location:
        try:
            return await self.copies.locate(source)
        except OtherCheckpointError as error:
            self._give_up(error)
            await asyncio.Event().wait()  # the engine must not fail first: that would cost a rung
            raise

    async def find_adapter(self, path: str) -> Location:
        return await self.copies.find_adapter(path)

    def _as_seen_here(self, leaders: Status) -> Status:
        here = self._parts.describe()
        engines = [
            msgspec.structs.replace(engine, pids=here.parts.get(engine.id, []))
            for engine in leaders.engines
        ]
        address = self._address() or leaders.address
        changes = {"address": address, "pid": os.getpid(), "engines": engines, "gms": here.gms}
        return msgspec.structs.replace(leaders, **changes)

    def _status_without_leader(self) -> Status:
        parts = self._parts
        return Status(
            state="recovering" if parts.leaders_run else "starting",
            address=self._address() or parts.seat.name,
            pid=os.getpid(),
            engines=[],
            gms=parts.launcher.gms.status(),
            recoveries=[],
            alerts=alerts_of(parts),
            snapshot=None,
            waiting_for=parts.front.out_of_touch or "the leader does not answer",
            hosts=(parts.describe(),),
        )

    def _address(self) -> str | None:
        has_api = self._parts.seat.has_api
        return str(self._parts.launcher.service.endpoint) if has_api else None
