"""The one piece of middleware that an engine's HTTP server needs."""

import asyncio
import signal
from collections.abc import Callable
from typing import Any, cast

import uvicorn
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from llm_recover.contract.http import restore_client
from llm_recover.engine import lifeline
from llm_recover.engine.server import inputs, repeats, several, tickets
from llm_recover.engine.server.agent import Agent, Engine
from llm_recover.resume.asgi import App, AsgiMessage, Receive, Send
from llm_recover.resume.frames import RESUMABLE_ROUTES
from llm_recover.resume.middleware import call_with_journal


class AgentMiddleware:
    """For a Starlette application. It starts the agent, and puts `behind_gateway` around it all.

    It adds no route: the agent has its own channel.
    """

    def __init__(self, app: App, make_engine: Callable[[Any, lifeline.Lifeline], Engine]) -> None:
        self._app = app
        self._make_engine = make_engine
        self._agent: asyncio.Task[None] | None = None

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await self._app(scope, receive, send)
            return
        # Starlette turns an exception into a 500 outside all middleware that can be added. That
        # answer, too, may have to go into a frame.
        application = scope["app"]
        application.middleware_stack = behind_gateway(application.middleware_stack)

        async def start_agent_too(event: AsgiMessage) -> None:
            await send(event)
            if event["type"] == "lifespan.startup.complete":
                self._start_agent(application)

        await self._app(scope, receive, start_agent_too)

    def _start_agent(self, application: Any) -> None:
        line = several.join()
        with line.failures_reported():
            engine = self._make_engine(application, line)
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().remove_signal_handler(signum)
        lifeline.die_on_signals()
        self._agent = asyncio.create_task(Agent(engine, line).start())


def behind_gateway(app: App) -> App:
    """Takes what the gateway adds to a request, so that `app` sees the client's own."""
    # uvicorn has applied this already, but to a Unix socket's peer, which it does not trust.
    trusted = uvicorn.Config(app, log_config=None).forwarded_allow_ips
    behind_proxies = cast(App, ProxyHeadersMiddleware(cast(Any, app), trusted))

    async def serve(scope: AsgiMessage, receive: Receive, send: Send) -> None:
        restore_client(scope)
        tickets.take_from(scope)
        repeats.take_from(scope)
        if scope.get("method") != "HEAD" and not scope["path"].endswith(RESUMABLE_ROUTES):
            send = _with_typed_names(send)
        await call_with_journal(behind_proxies, scope, receive, send)

    return serve


def _with_typed_names(send: Send) -> Send:
    held: list[AsgiMessage] = []

    async def send_renamed(message: AsgiMessage) -> None:
        if not held and not (message["type"] == "http.response.start" and _is_plain_json(message)):
            await send(message)
            return
        held.append(message)
        if len(held) > 1 and not message.get("more_body"):
            body = inputs.with_typed_names(b"".join(part.get("body", b"") for part in held))
            await send(_with_length(held[0], len(body)))
            await send({"type": "http.response.body", "body": body})

    return send_renamed


def _is_plain_json(head: AsgiMessage) -> bool:
    headers = dict(head.get("headers", []))
    is_json = headers.get(b"content-type", b"").startswith(b"application/json")
    return is_json and b"content-length" in headers and b"content-encoding" not in headers


def _with_length(head: AsgiMessage, length: int) -> AsgiMessage:
    others = [header for header in head["headers"] if header[0] != b"content-length"]
    return {**head, "headers": [*others, (b"content-length", b"%d" % length)]}
