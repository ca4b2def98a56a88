"""One client's connection: aiohttp's, made to accept what the stock servers accept.

aiohttp has no option for any of this, so it uses the library's inner parts.
"""

import asyncio
import logging
import select
from collections.abc import Callable
from typing import cast

from aiohttp import http_parser, http_writer, web
from aiohttp.http_exceptions import BadHttpMessage
from aiohttp.typedefs import RawHeaders
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE
from multidict import CIMultiDict, CIMultiDictProxy

from llm_recover.gateway.body import SMALL_BODY_BYTES
from llm_recover.gateway.upstream import MAX_HEADER_BYTES, MAX_HEADERS

# Two of one of these could make us and the engine see different requests.
_SINGLE_HEADERS = ("content-length", "host", "transfer-encoding")
_NEVER = 10**8  # seconds. aiohttp's own timer would close a connection with an unread request
_serialize_utf8_headers = http_writer._serialize_headers


class _HeadersParser(http_parser.HeadersParser):
    """aiohttp's refuses a second Content-Type or User-Agent, which proxies and SDKs do send."""

    def parse_headers(self, lines: list[bytes]) -> tuple[CIMultiDictProxy[str], RawHeaders]:
        try:
            return super().parse_headers(lines)
        except BadHttpMessage:
            return self._parse_one_by_one(lines)

    def _parse_one_by_one(self, lines: list[bytes]) -> tuple[CIMultiDictProxy[str], RawHeaders]:
        headers: CIMultiDict[str] = CIMultiDict()
        raw_headers: list[tuple[bytes, bytes]] = []
        for line in filter(None, lines):
            header, raw_header = super().parse_headers([line, b""])
            headers.extend(header)
            raw_headers += raw_header
        for name in _SINGLE_HEADERS:
            if len(headers.getall(name, ())) > 1:
                raise BadHttpMessage(f"more than one {name} header")
        return CIMultiDictProxy(headers), tuple(raw_headers)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, on_lost: Callable[["Connection"], None]) -> None:
        loop = asyncio.get_running_loop()
        no_log = cast(logging.Logger, None)  # the engine keeps its own
        super().__init__(server, loop=loop, keepalive_timeout=_NEVER, access_log=no_log)
        # The parser in Python, since the one in C cannot be changed.
        parser = http_parser.HttpRequestParserPy(
            self,
            loop,
            SMALL_BODY_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
            payload_exception=web.RequestPayloadError,
            auto_decompress=False,
            max_msg_queue_size=MAX_MSG_QUEUE_SIZE,
        )
        parser._headers_parser = _HeadersParser(MAX_HEADER_BYTES, MAX_HEADERS, MAX_HEADER_BYTES)
        self._parser = parser
        self._on_lost = on_lost
        self._answered_at = loop.time()
        self.is_last_request = False

    def close_if_idle_for(self, seconds: float) -> None:
        """After a pause of this process, a request may be there that we have not yet read."""
        if self.transport is None or self.transport.is_closing():
            return
        # Not `_request_in_progress`, which is set only a turn of the loop after a request is taken.
        if self._waiter is None or self._waiter.done():
            return
        if self._loop.time() - self._answered_at < seconds:
            return
        unread = select.poll()
        unread.register(self.transport.get_extra_info("socket"), select.POLLIN)
        if not unread.poll(0):
            self.force_close()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        try:
            return await super().finish_response(request, resp, start_time)
        finally:
            self._answered_at = self._loop.time()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._on_lost(self)


class Request(web.BaseRequest):
    async def _prepare_hook(self, response: web.StreamResponse) -> None:
        assert isinstance(self.protocol, Connection)
        if self.protocol.is_last_request and not isinstance(response, web.WebSocketResponse):
            response.force_close()
            response.headers["Connection"] = "close"


def pass_any_bytes_in_headers() -> None:
    """aiohttp reads a byte that is not UTF-8, such as a name in Latin-1, but would not write it."""
    http_writer._serialize_headers = _serialize_headers


def _serialize_headers(status_line: str, headers: CIMultiDict[str]) -> bytes:
    if status_line.isascii() and all(map(str.isascii, headers.values())):
        return _serialize_utf8_headers(status_line, headers)
    lines = [status_line, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(map(http_writer._safe_header, lines)).encode(errors="surrogateescape")
