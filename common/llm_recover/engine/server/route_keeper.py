"""Records, replays and refuses the routes of a FastAPI application, as their classes say.

It stands just before the routes. So a call is recorded only after the user's guards have let it
pass, and is replayed without credentials, which are never kept and may have expired.
"""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from starlette.routing import compile_path

from llm_recover.contract import operations
from llm_recover.contract.client_state import Call
from llm_recover.contract.http import error_body, route_of
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.server.routes import RefusedRoute, Remember, ReplayedRoute, RouteClass
from llm_recover.resume.asgi import App, AsgiMessage, Receive, Send, starting_with
from llm_recover.system.units import MIB, format_bytes

MAX_CALL_BYTES = 32 * MIB


class _Refusal(NamedTuple):
    status: HTTPStatus
    message: str


class RouteKeeper:
    def __init__(self, application: Any, routes: Mapping[str, RouteClass], line: Lifeline) -> None:
        self._application = application
        self._routes = routes
        self._line = line
        self._patterns = [(compile_path(path)[0], routes[path]) for path in routes if "{" in path]
        self._router: App = application.router.middleware_stack
        application.router.middleware_stack = self
        line.offer_on_loop(operations.Replay, self._replay)

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        path = route_of(scope.get("path", ""), scope.get("root_path", ""))
        route = self._class_of(path) if scope["type"] == "http" else None
        remember = route.remember if isinstance(route, ReplayedRoute) else None
        if not (remember or isinstance(route, RefusedRoute)):
            await self._router(scope, receive, send)
            return
        body = await Request(scope, receive).body()
        call = Call(scope["method"], path, scope["query_string"], body)
        if refusal := _refusal(route, call):
            await _refuse(refusal, send)
            return
        if remember:
            send = self._reporting(call, remember, send)
        await self._router(scope, starting_with(body, receive), send)

    def _class_of(self, path: str) -> RouteClass | None:
        """None for a route of the user's own."""
        with_parameters = (route for pattern, route in self._patterns if pattern.match(path))
        return self._routes.get(path) or next(with_parameters, None)

    def _reporting(self, call: Call, remember: Remember, send: Send) -> Send:
        """The supervisor hears of a change before the client does."""
        held: list[AsgiMessage] = []

        async def send_after_report(message: AsgiMessage) -> None:
            held.append(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                answer = b"".join(part.get("body", b"") for part in held)
                if held[0]["status"] == HTTPStatus.OK and (change := remember(call, answer)):
                    self._line.send(change)
                for part in held:
                    await send(part)

        return send_after_report

    async def _replay(self, replay: operations.Replay) -> bool:
        call = replay.call
        scope = {
            "type": "http",
            "app": self._application,
            "method": call.method,
            "path": call.path,
            "query_string": call.query,
            "headers": [(b"content-type", b"application/json")],
        }
        sent: list[AsgiMessage] = []

        async def keep(message: AsgiMessage) -> None:
            sent.append(message)

        receive = starting_with(call.body, asyncio.get_running_loop().create_future)
        try:
            await AsyncExitStackMiddleware(self._router)(scope, receive, keep)
        except (HTTPException, RequestValidationError):
            return False
        return bool(sent[0]["status"] == HTTPStatus.OK)


def _refusal(route: RouteClass | None, call: Call) -> _Refusal | None:
    if isinstance(route, RefusedRoute) and not (route.unless and route.unless(call)):
        return _Refusal(HTTPStatus.FORBIDDEN, f"{call.path} is refused: {route.reason}")
    if len(call.body) > MAX_CALL_BYTES:
        limit = format_bytes(MAX_CALL_BYTES)
        message = f"{call.path} is repeated after a failover, so its body may have {limit} at most"
        return _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    return None


async def _refuse(refusal: _Refusal, send: Send) -> None:
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": refusal.status.value, "headers": headers})
    await send({"type": "http.response.body", "body": error_body(refusal.status, refusal.message)})
