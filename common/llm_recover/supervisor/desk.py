"""The questions on the control socket that a leader and a follower answer differently."""

import asyncio
from contextlib import suppress
from typing import Protocol

from llm_recover.contract import control
from llm_recover.contract.pins import Input, Location
from llm_recover.contract.status import Status
from llm_recover.errors import RecoverError
from llm_recover.supervisor.handover import hand_over
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.followers import Member
from llm_recover.supervisor.hosts.line import LineClosedError, Reply
from llm_recover.supervisor.reloading import Reloading
from llm_recover.supervisor.replica import Replica
from llm_recover.supervisor.status import status_of
from llm_recover.system import tasks
from llm_recover.system.waiting import ends_within

NOT_OVER_HOSTS = "`reload` is refused over several hosts; restart each with its new command"

_DESCRIPTION_SECONDS = 1


class Desk(Protocol):
    @property
    def host(self) -> Host: ...

    async def status(self) -> Status: ...

    async def hand_over(self, timeout: float) -> Status: ...

    def reload(self, request: control.Reload) -> tuple[Reloading, asyncio.Task[str | None]]:
        """Begins one. The task gives the reason if it fails, and outlives whoever has asked."""

    async def locate(self, source: Input, engine: str) -> Location: ...

    async def find_adapter(self, path: str) -> Location: ...


class LeadersDesk(Desk):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._reloading: asyncio.Task[str | None] | None = None

    @property
    def host(self) -> Host:
        return self._replica

    async def status(self) -> Status:
        changes = await self._replica.launcher.inputs.changes()
        await self._renew_reports()
        return status_of(self._replica, tuple(changes))

    async def hand_over(self, timeout: float) -> Status:
        await hand_over(self._replica, timeout)
        await self._renew_reports()
        return status_of(self._replica)

    def reload(self, request: control.Reload) -> tuple[Reloading, asyncio.Task[str | None]]:
        if self._replica.launcher.service.hosts:
            raise RecoverError(NOT_OVER_HOSTS)
        if self._reloading and not self._reloading.done():
            raise RecoverError("another reload is under way")
        reloading = Reloading(self._replica, request)
        self._reloading = tasks.spawn(reloading.why_it_fails())
        return reloading, self._reloading

    async def close(self) -> None:
        if self._reloading:
            await asyncio.wait([self._reloading])  # it ends with the replica

    async def locate(self, source: Input, engine: str) -> Location:
        return await self._replica.launcher_of(engine).inputs.locate(source)

    async def find_adapter(self, path: str) -> Location:
        raise RecoverError(f"the adapter's copy at {path} is gone")

    async def _renew_reports(self) -> None:
        """The last beat's may lack an engine's processes."""
        heard = [member for member in self._replica.followers.in_order if not member.is_silent]
        replies = [(member, member.line.ask(messages.Describe())) for member in heard]
        await ends_within(_DESCRIPTION_SECONDS, _note_reports(replies))


async def _note_reports(replies: list[tuple[Member, Reply[messages.Report]]]) -> None:
    for member, reply in replies:
        with suppress(LineClosedError):
            member.report = await reply
