"""What the gateway and an engine's middleware agree on: the client's address, and error replies."""

from collections.abc import MutableMapping
from http import HTTPStatus
from typing import Any

import msgspec

# The gateway always overwrites it, so that a client cannot choose its value.
CLIENT_HEADER = "x-llm-recover-client"


def describe_client(secure: bool, peer: object) -> str:
    host, port = peer[:2] if isinstance(peer, tuple) else ("", 0)
    return f"{int(secure)},{host},{port}"


def restore_client(scope: MutableMapping[str, Any]) -> None:
    """Make an ASGI scope look as if the client had connected directly."""
    headers = scope["headers"]
    for index, (name, value) in enumerate(headers):
        if name == CLIENT_HEADER.encode():
            del headers[index]
            secure, host, port = value.decode().split(",")
            if host:
                scope["client"] = (host, int(port))
            if secure == "1":
                scope["scheme"] = "wss" if scope["type"] == "websocket" else "https"
            return


def error_body(status: HTTPStatus, message: str) -> bytes:
    """In the engines' own format."""
    kind = status.phrase.title().replace(" ", "") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status.value}
    return msgspec.json.encode({"error": error})
