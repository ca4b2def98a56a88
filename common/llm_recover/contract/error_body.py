"""The engines' own error format, in which the gateway and an engine's middleware both refuse."""

from http import HTTPStatus

import msgspec


def error_body(status: HTTPStatus, message: str) -> bytes:
    kind = status.phrase.title().replace(" ", "") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status.value}
    return msgspec.json.encode({"error": error})
