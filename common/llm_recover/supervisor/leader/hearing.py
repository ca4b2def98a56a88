"""Turns what a follower says into the replica's events, and answers what it asks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from llm_recover.contract.pins import Input, Pin
from llm_recover.inputs import samples
from llm_recover.policy import events
from llm_recover.supervisor.desk import LeadersDesk
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.followers import Member
from llm_recover.supervisor.replica import Replica
from llm_recover.system import scarcity

logger = logging.getLogger(__name__)


class Hearing:
    """`on_leaving` is called when a member has come to be leaving."""

    def __init__(self, replica: Replica, on_leaving: Callable[[], None]) -> None:
        self._replica = replica
        self._on_leaving = on_leaving
        self._desk = LeadersDesk(replica)
        self._pins: dict[Input, messages.LeadersPin] = {}  # as they were first described
        self._sampling = asyncio.Lock()

    def note_report(self, member: Member, report: messages.Report) -> None:
        member.report = report
        for name, steps in report.steps.items():
            if engine := self._replica.living(name):
                engine.steps_elsewhere[member.seat.name] = steps

    def hear(self, member: Member, request: messages.Request) -> Awaitable[object] | None:
        replica = self._replica
        match request:
            case messages.PartReady(name, ready) if engine := self._replica.living(name):
                replica.engine_ready(engine, ready, member.seat)
            case messages.PartFailed(failed):
                self._part_failed(member, failed)
            case messages.RanLoader(name, reason) if engine := self._replica.living(name):
                engine.ran_loader = True
                replica.engine_ran_loader(engine, reason)
            case messages.DeviceUsed(device):
                replica.report(events.DeviceUsed(device))
            case messages.DeviceFaulted(fault):
                replica.integrity.hear_of(fault)
            case messages.Answered():
                replica.report(events.Answered())
            case messages.TakeFloor(name):
                return self._give_floor(member, name)
            case messages.LeaveFloor(name) if replica.floor and replica.floor.engine == name:
                replica.floor.leave(member)
            case messages.DescribePin(source):
                return self._describe_pin(source)
            case messages.ListAdapters():
                return self._list_adapters()
            case messages.GetStatus():
                return self._desk.status()
            case messages.FailOver(timeout):
                return self._desk.hand_over(timeout)
            case messages.Leave():
                logger.info("%s is stopping, once the open requests have ended", member.seat.name)
                member.is_leaving = True
                self._on_leaving()
                return self._until_unneeded()
        return None

    def _part_failed(self, member: Member, failed: events.Failed) -> None:
        if engine := self._replica.living(failed.engine):
            reason = f"on {member.seat.name}, {failed.reason}"
            self._replica.followers.note_failure(failed)
            engine.fail(failed.cause, reason)
        else:
            self._replica.report(events.AlsoFailed(failed.engine, failed.symptoms))

    async def _give_floor(self, member: Member, engine: str) -> bool:
        floor = self._replica.floor
        return floor is not None and floor.engine == engine and await floor.take(member)

    async def _describe_pin(self, source: Input) -> messages.LeadersPin:
        inputs = self._replica.launcher.inputs
        location = await asyncio.shield(inputs.locate(source))  # our own engine may need it too
        async with self._sampling:
            if source not in self._pins:
                pin = inputs.pin_of(source)
                digests = await scarcity.retry_in_thread(samples.digests_of, pin)
                self._pins[source] = messages.LeadersPin(location, pin.commit, digests)
        return self._pins[source]

    async def _list_adapters(self) -> list[Pin]:
        at_start = [
            pin for pin in self._replica.launcher.inputs.pins if pin.input.kind == "adapter"
        ]
        return at_start + self._replica.client_state.adapters.pins

    async def _until_unneeded(self) -> None:
        replica = self._replica
        if replica.gateway.switch.serving:
            theirs = replica.followers.ask(messages.FinishRequests(), replica.followers.with_api)
            await replica.gateway.until_open_requests_end()
            await theirs.of_those_left()
        if replica.is_stopping:  # it takes requests on the open connections until it dismisses all
            await asyncio.Event().wait()
