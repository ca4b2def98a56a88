"""Carries the client's address past the gateway, for the engine's logs and middleware."""

from collections.abc import MutableMapping
from typing import Any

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
