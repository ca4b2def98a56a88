"""What the gateway and an engine's middleware agree on: routes, the client's address, errors."""

import re
from collections.abc import Iterable, MutableMapping
from http import HTTPStatus
from typing import Any

import msgspec

# The gateway always overwrites it, so that a client cannot choose its value.
LIVENESS_ROUTE = "/recover/live"
SWITCHED_OFF = "recovery is off\n"  # what a stock engine answers there
CLIENT_HEADER = "x-llm-recover-client"


class RouteSet:
    """The paths that fit any of these templates, such as `/v1/responses/{id}/cancel`."""

    def __init__(self, templates: Iterable[str] = ()) -> None:
        patterns = ["[^/]+".join(map(re.escape, re.split("{.*?}", path))) for path in templates]
        self._patterns = re.compile("|".join(patterns) or "(?!)")

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and bool(self._patterns.fullmatch(path))


def route_of(path: str, root_path: str) -> str:
    """The path as the engine's router sees it, which serves with and without its root."""
    return path.removeprefix(root_path) if path.startswith(f"{root_path}/") else path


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
