"""`/metrics`: the serving engine's, if it has any, and then ours. A scrape is never held.

While no engine answers, its last metrics stand in. A user's middleware may guard them, and then it
guards ours too. That guard cannot be asked then, so only a scraper that it has admitted is served.
"""

import asyncio
import re
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web
from cachetools import TTLCache

from llm_recover.contract.plugin import Service
from llm_recover.gateway import callers
from llm_recover.gateway.headers import end_to_end, for_engine
from llm_recover.gateway.replies import unavailable
from llm_recover.gateway.switch import Switch
from llm_recover.gateway.totals import Totals
from llm_recover.gateway.upstream import Upstream

ROUTE = "/metrics"
# Well within Prometheus's usual 10 s, so that our metrics arrive while an engine hangs.
_ENGINE_TIMEOUT_SECONDS = 3
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class Scrapes:
    def __init__(self, service: Service, switch: Switch) -> None:
        self._switch = switch
        self._queue_gauge = service.queue_gauge
        self._may_be_guarded = service.may_guard_metrics
        self._admitted: MutableMapping[bytes, None]
        self._admitted = TTLCache(callers.REMEMBERED_CALLERS, callers.ADMISSION_SECONDS)
        self._totals = Totals()
        self._counting: Upstream | None = None  # the engine whose metrics were kept last

    def change_service(self, service: Service) -> None:
        self._may_be_guarded = service.may_guard_metrics
        self._admitted.clear()

    async def answer(
        self, request: web.BaseRequest, own_metrics: Callable[[], bytes]
    ) -> web.Response:
        scraper = callers.by_all_that_shows(request)
        upstream = self._switch.serving
        answer, body = await _ask(request, upstream)
        if answer is None:
            if self._may_be_guarded and scraper not in self._admitted:
                return unavailable("no engine can say whether you may read the metrics").response()
        elif self._is_denial(answer.status):
            self._may_be_guarded = True
            self._admitted.pop(scraper, None)
            return web.Response(status=answer.status, headers=end_to_end(answer.headers), body=body)
        elif upstream and answer.status == HTTPStatus.OK:
            self._admitted[scraper] = None
            self._keep(upstream, answer.content_type, body)
        metrics = self._with_our_queue(self._totals.text) + own_metrics()
        return web.Response(body=metrics, headers={"Content-Type": _TEXT_FORMAT})

    async def prime(self, upstream: Upstream) -> None:
        """So that the engine's series are there even if the first scrape comes in a recovery."""
        if not self._may_be_guarded and (answer := await upstream.get(ROUTE)):
            self._keep(upstream, *answer)

    def _keep(self, upstream: Upstream, content_type: str, body: bytes) -> None:
        if upstream is not self._counting:
            if upstream.is_cut_off:  # a late answer
                return
            self._counting = upstream
            self._totals.begin_next_engine()
        self._totals.update(body.rstrip(b"\n") + b"\n" if content_type == "text/plain" else b"")

    def _with_our_queue(self, metrics: bytes) -> bytes:
        """Routers add up a gauge's series, so the first one takes them all."""
        waiting = self._switch.waiting
        if not (waiting and self._queue_gauge):
            return metrics
        series = rb"(?m)^(%s(?:\{.*\})? )(\S+)" % re.escape(self._queue_gauge).encode()
        return re.sub(
            series, lambda found: b"%s%a" % (found[1], float(found[2]) + waiting), metrics, count=1
        )

    def _is_denial(self, status: int) -> bool:
        if status == HTTPStatus.NOT_FOUND:  # without a guard, the engine just has no metrics
            return self._may_be_guarded
        return status != HTTPStatus.OK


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
