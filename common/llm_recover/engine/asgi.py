"""The one piece of middleware that an engine's HTTP server needs."""

import asyncio
import signal
from collections.abc import Callable
from typing import Any

from llm_recover.engine import control, lifeline
from llm_recover.engine.agent import Agent, Engine
from llm_recover.engine.forwarding import restore_client
from llm_recover.resume.middleware import App, Message, Receive, Send, call_with_journal


class AgentMiddleware:
    """Starts the agent and keeps journals. It adds no route: the agent has its own channel."""

    def __init__(self, app: App, make_engine: Callable[[Any, lifeline.Lifeline], Engine]) -> None:
        self._app, self._make_engine = app, make_engine
        self._agent: asyncio.Task[None] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            restore_client(scope)
            return await call_with_journal(self._app, scope, receive, send)

        async def start_agent_too(event: Message) -> None:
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
