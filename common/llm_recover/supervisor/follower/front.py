"""Does what the leader asks of this host's port."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from llm_recover.errors import RecoverError
from llm_recover.gateway.upstream import Upstream
from llm_recover.policy.poison.origin import Failure
from llm_recover.supervisor import handover
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.floor import holding
from llm_recover.supervisor.hosts.line import Line, LineClosedError


class Front:
    """`line` gives that of the present session."""

    def __init__(self, host: Host, line: Callable[[], Line]) -> None:
        self.serving: str | None = None
        self.out_of_touch: str | None = None
        self._host = host
        self._gateway = host.gateway
        self._switch = host.gateway.switch
        self._line = line
        self._leaders_trouble: str | None = None
        self._pause = ExitStack()

    def lose_touch(self, reason: str) -> None:
        self.out_of_touch = reason
        self._show_trouble()

    def regain_touch(self) -> None:
        self.out_of_touch = None
        self._show_trouble()

    def show(self, outlook: messages.Outlook) -> None:
        self._leaders_trouble = outlook.trouble_with_hosts
        self._gateway.awaiting_shadow = outlook.awaiting_shadow
        self._gateway.shadow_can_take_over = outlook.shadow_can_take_over
        self._show_trouble()

    def hold(self) -> None:
        self.serving = None
        self._switch.hold()
        self._pause.close()

    def route_to(self, engine: EngineHandle, failure: Failure | None) -> None:
        self.serving = engine.id
        take = functools.partial(self._take_floor, engine.id)
        floor = functools.partial(holding, take, lambda: self._tell(messages.LeaveFloor(engine.id)))
        upstream = Upstream(engine, lambda: self._tell(messages.Answered()), floor)
        self._gateway.route_to(upstream, failure)

    def pause(self, request: messages.Pause) -> Awaitable[None]:
        paused = self._pause.enter_context(self._switch.paused()) if self._switch.is_open else None
        return self._until_replaceable(paused, request)

    def unpause(self) -> None:
        self._pause.close()

    async def stand_back(self, engine: str) -> bool:
        upstream = self._switch.serving
        if upstream is None or engine != self.serving:
            return False
        return await upstream.entrance.stand_back()

    def go_on(self, engine: str) -> None:
        if self._switch.serving and engine == self.serving:
            self._switch.serving.entrance.go_on()

    async def _until_replaceable(self, paused: Upstream | None, request: messages.Pause) -> None:
        if paused is None:
            raise RecoverError("no engine serves")
        await handover.until_replaceable(paused, request.timeout)
        await handover.require_successor(self._host, request.successor)

    async def _take_floor(self, engine: str) -> bool:
        with suppress(LineClosedError):
            return await self._line().ask(messages.TakeFloor(engine))
        return False

    def _tell(self, request: messages.LeaveFloor | messages.Answered) -> None:
        self._line().tell(request)

    def _show_trouble(self) -> None:
        self._gateway.trouble_with_hosts = self.out_of_touch or self._leaders_trouble
