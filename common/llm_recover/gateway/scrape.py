"""`/metrics`: the serving engine's, if it has any, and then ours. A scrape is never held.

A user's middleware may guard the engine's metrics, and then it guards ours too. While no engine
answers, that guard cannot be asked, so only a scraper that it has admitted before is served.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web

from llm_recover.gateway.headers import end_to_end, for_engine
from llm_recover.gateway.replies import unavailable
from llm_recover.gateway.upstream import Upstream

# Well within Prometheus's usual 10 s, so that our metrics arrive while an engine hangs.
_ENGINE_TIMEOUT_SECONDS = 3
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_ADMISSION_SECONDS = 3600  # as long as an engine may take to start
_REMEMBERED_SCRAPERS = 256


class Scrapes:
    def __init__(self, may_be_guarded: bool) -> None:
        self._may_be_guarded = may_be_guarded
        self._admitted_at: dict[bytes, float] = {}

    async def answer(
        self, request: web.BaseRequest, upstream: Upstream | None, own_metrics: Callable[[], bytes]
    ) -> web.Response:
        scraper = _identify(request)
        engine_metrics = b""
        answer, body = await _ask(request, upstream)
        if answer is None:
            if self._may_be_guarded and not self._was_admitted(scraper):
                return unavailable("no engine can say whether you may read the metrics").response()
        elif self._is_denial(answer.status):
            self._may_be_guarded = True
            self._admitted_at.pop(scraper, None)
            return web.Response(status=answer.status, headers=end_to_end(answer.headers), body=body)
        elif answer.status == HTTPStatus.OK:
            self._remember_admission(scraper)
            if answer.content_type == "text/plain":
                engine_metrics = body.rstrip(b"\n") + b"\n"
        return web.Response(
            body=engine_metrics + own_metrics(), headers={"Content-Type": _TEXT_FORMAT}
        )

    def _is_denial(self, status: int) -> bool:
        if status == HTTPStatus.NOT_FOUND:  # without a guard, the engine just has no metrics
            return self._may_be_guarded
        return status != HTTPStatus.OK

    def _remember_admission(self, scraper: bytes) -> None:
        self._admitted_at.pop(scraper, None)  # so that the dict stays in order of admission
        self._admitted_at[scraper] = time.monotonic()
        if len(self._admitted_at) > _REMEMBERED_SCRAPERS:
            oldest = next(iter(self._admitted_at))
            del self._admitted_at[oldest]

    def _was_admitted(self, scraper: bytes) -> bool:
        admitted_at = self._admitted_at.get(scraper)
        return admitted_at is not None and time.monotonic() - admitted_at < _ADMISSION_SECONDS


def _identify(request: web.BaseRequest) -> bytes:
    """A digest of all that a guard can see of a scrape."""
    seen = (request.remote, request.raw_path, sorted(request.raw_headers))
    return hashlib.sha256(ascii(seen).encode()).digest()


async def _ask(
    request: web.BaseRequest, upstream: Upstream | None
) -> tuple[aiohttp.ClientResponse | None, bytes]:
    """The engine's answer and its body. The answer is None if none comes, or a 5xx."""
    if upstream is None:
        return None, b""
    url, headers = for_engine(request)
    # Our metrics can be appended only to uncompressed plain text.
    headers["Accept"] = _TEXT_FORMAT
    headers.popall("Accept-Encoding", None)
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(_ENGINE_TIMEOUT_SECONDS):
            answer = await upstream.session.get(url, headers=headers, allow_redirects=False)
            with upstream.reading(answer):
                if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                    return answer, await answer.read()
    return None, b""
