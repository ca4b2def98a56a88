"""The replies that the gateway makes up itself, in the engines' own error format."""

import re
from http import HTTPStatus

import msgspec
from aiohttp import web

from llm_recover.contract.http import error_body

# After the first two the connection is out of step. After a 503 a new one may find another replica.
_CLOSING = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.SERVICE_UNAVAILABLE)


class RefusalError(Exception):
    """Ends a request with an error reply."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        return error_body(self.status, str(self))

    def event(self, path: str, last_events: bytes) -> bytes:
        """The event with which the API at `path` reports an error in the middle of a stream."""
        error: dict[str, object]
        if path.endswith("/v1/messages"):
            error = {"error": {"type": "api_error", "message": str(self)}}
        elif "/v1/responses" in path:
            numbers = re.findall(rb'"sequence_number": ?(\d+)', last_events)
            error = {"code": "server_error", "message": str(self), "param": None}
            error["sequence_number"] = int(numbers[-1]) + 1 if numbers else 0
        else:
            return b"data: %s\n\n" % self.body()
        return b"event: error\ndata: %s\n\n" % msgspec.json.encode({"type": "error", **error})

    def response(self) -> web.Response:
        response = web.Response(
            status=self.status, body=self.body(), content_type="application/json"
        )
        if self.status is HTTPStatus.SERVICE_UNAVAILABLE:
            response.headers["Retry-After"] = "5"
        if self.status in _CLOSING:
            response.force_close()
        return response


def unavailable(message: str) -> RefusalError:
    return RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, message)
