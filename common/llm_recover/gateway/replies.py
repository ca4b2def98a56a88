"""The replies that the gateway makes up itself, in the engines' own error format."""

from http import HTTPStatus

import msgspec
from aiohttp import web


class RefusalError(Exception):
    """Ends a request with an error reply."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        kind = self.status.phrase.title().replace(" ", "") + "Error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status.value}
        return msgspec.json.encode({"error": error})

    def response(self) -> web.Response:
        retry = {"Retry-After": "5"} if self.status is HTTPStatus.SERVICE_UNAVAILABLE else None
        return web.Response(
            status=self.status, body=self.body(), content_type="application/json", headers=retry
        )


def unavailable(message: str) -> RefusalError:
    return RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, message)
