"""The parts of ASGI that the middleware needs."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
App = Callable[[AsgiMessage, Receive, Send], Awaitable[None]]


def take_header(scope: AsgiMessage, name: str) -> bytes | None:
    """The header's value, which the application then does not see."""
    wanted = name.encode()
    value: bytes | None = dict(scope["headers"]).get(wanted)
    if value is not None:
        scope["headers"] = [header for header in scope["headers"] if header[0] != wanted]
    return value


async def read_body(receive: Receive) -> bytes | None:
    """None if the connection ends first."""
    chunks = []
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)
    return None


def starting_with(body: bytes, receive: Receive) -> Receive:
    """A `receive` that gives a body which has been read already, and then the real messages."""
    unread: list[AsgiMessage] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_body_first() -> AsgiMessage:
        if unread:
            return unread.pop()
        return await receive()

    return receive_body_first
