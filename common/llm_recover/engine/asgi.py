"""The one piece of middleware that an engine's HTTP server needs."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from llm_recover.engine import control, lifeline
from llm_recover.engine.agent import Agent, Engine
from llm_recover.engine.forwarding import restore_client

_Event = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Event]]
_Send = Callable[[_Event], Awaitable[None]]
App = Callable[[_Event, _Receive, _Send], Awaitable[None]]


class AgentMiddleware:
    """Starts the agent with the server. It adds no route: the agent has a channel of its own."""

    def __init__(self, app: App, make_engine: Callable[[Any, lifeline.Lifeline], Engine]) -> None:
        self._app, self._make_engine = app, make_engine
        self._agent: asyncio.Task[None] | None = None

    async def __call__(self, scope: _Event, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "lifespan":
            restore_client(scope)
            return await self._app(scope, receive, send)

        async def start_agent_too(event: _Event) -> None:
            await send(event)
            if event["type"] == "lifespan.startup.complete":
                self._start_agent(scope["app"])

        return await self._app(scope, receive, start_agent_too)

    def _start_agent(self, application: Any) -> None:
        line = lifeline.join(control.SERVER)
        with line.failures_reported():
            engine = self._make_engine(application, line)
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().remove_signal_handler(signum)
        lifeline.die_on_signals()
        self._agent = asyncio.create_task(Agent(engine, line).start())
