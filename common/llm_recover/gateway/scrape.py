"""`/metrics`: the serving engine's, if it has any, and then ours. A scrape is never held.

Whatever guards the engine's metrics guards ours. While the guard cannot be asked, only a scrape
that it has let pass before is answered.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web

from llm_recover.gateway.headers import end_to_end, target
from llm_recover.gateway.replies import unavailable
from llm_recover.gateway.upstream import Upstream

# Well within Prometheus's usual 10 s, so that our metrics arrive while an engine hangs.
_ENGINE_TIMEOUT_SECONDS = 3
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_PASS_SECONDS = 3600  # as long as an engine may take to start
_REMEMBERED_SCRAPERS = 256


class Scrapes:
    def __init__(self, may_be_guarded: bool) -> None:
        self._may_be_guarded = may_be_guarded
        self._passed_at: dict[bytes, float] = {}

    async def answer(
        self, request: web.BaseRequest, upstream: Upstream | None, ours: Callable[[], bytes]
    ) -> web.Response:
        scraper, theirs = _identify(request), b""
        answer, body = await _ask(request, upstream)
        if answer is None:
            if self._may_be_guarded and not self._has_passed(scraper):
                return unavailable("no engine can say whether you may read the metrics").response()
        elif self._is_denial(answer.status):
            self._may_be_guarded = True
            self._passed_at.pop(scraper, None)
            return web.Response(status=answer.status, headers=end_to_end(answer.headers), body=body)
        elif answer.status == HTTPStatus.OK:
            self._let_pass(scraper)
            if answer.content_type == "text/plain":
                theirs = body.rstrip(b"\n") + b"\n"
        return web.Response(body=theirs + ours(), headers={"Content-Type": _TEXT_FORMAT})

    def _is_denial(self, status: int) -> bool:
        if status == HTTPStatus.NOT_FOUND:  # without a guard, the engine just has no metrics
            return self._may_be_guarded
        return status != HTTPStatus.OK

    def _let_pass(self, scraper: bytes) -> None:
        self._passed_at.pop(scraper, None)
        self._passed_at[scraper] = time.monotonic()
        if len(self._passed_at) > _REMEMBERED_SCRAPERS:
            del self._passed_at[next(iter(self._passed_at))]

    def _has_passed(self, scraper: bytes) -> bool:
        passed_at = self._passed_at.get(scraper)
        return passed_at is not None and time.monotonic() - passed_at < _PASS_SECONDS


def _identify(request: web.BaseRequest) -> bytes:
    """All that a guard could have judged by."""
    seen = request.remote, request.raw_path, sorted(request.raw_headers)
    return hashlib.sha256(ascii(seen).encode()).digest()


async def _ask(
    request: web.BaseRequest, upstream: Upstream | None
) -> tuple[aiohttp.ClientResponse | None, bytes]:
    """None if no engine answers, or it answers with an error of its own."""
    if upstream is None:
        return None, b""
    url, headers = target(request)
    # Only the plain text format can be continued.
    headers["Accept"] = _TEXT_FORMAT
    headers.popall("Accept-Encoding", None)
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(_ENGINE_TIMEOUT_SECONDS):
            answer = await upstream.session.get(url, headers=headers, allow_redirects=False)
            with upstream.reading(answer):
                if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                    return answer, await answer.read()
    return None, b""
