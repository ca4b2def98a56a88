"""The engine's last answers on routes such as `/v1/models`, for routers that ask in a recovery.

An answer goes only to a caller that has had it from the engine, or to all if the engine gave it
to a request without credentials and has no guard that could look at anything else.
"""

from collections.abc import MutableMapping
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web
from cachetools import LRUCache, TTLCache

from llm_recover.contract.plugin import Service
from llm_recover.gateway import callers
from llm_recover.gateway.exchange import Exchange
from llm_recover.gateway.upstream import Upstream


class _Answer(NamedTuple):
    content_type: str
    body: bytes


class Descriptions:
    def __init__(self, service: Service) -> None:
        self._routes = service.describing_routes
        self._may_be_guarded = service.may_guard_metrics
        self._answers: MutableMapping[tuple[str, bytes], _Answer]  # by route and caller
        if self._may_be_guarded:
            self._answers = TTLCache(callers.REMEMBERED_CALLERS, callers.ADMISSION_SECONDS)
        else:
            self._answers = LRUCache(callers.REMEMBERED_CALLERS)

    def note(self, exchange: Exchange, response: web.StreamResponse) -> None:
        """With the engine's own response."""
        if not self._concerns(exchange):
            return
        key = exchange.route, self._caller(exchange.request)
        self._answers.pop(key, None)
        is_plain = response.status == HTTPStatus.OK and "Content-Encoding" not in response.headers
        if is_plain and isinstance(response, web.Response) and isinstance(response.body, bytes):
            self._answers[key] = _Answer(response.content_type, response.body)

    def last_answer(self, exchange: Exchange) -> web.Response | None:
        if not self._concerns(exchange):
            return None
        for caller in (self._caller(exchange.request), callers.WITHOUT_CREDENTIALS):
            if answer := self._answers.get((exchange.route, caller)):
                return web.Response(body=answer.body, content_type=answer.content_type)
        return None

    async def renew(self, upstream: Upstream) -> None:
        """At the start, and when what the engine serves has changed."""
        self._answers.clear()
        for route in [] if self._may_be_guarded else self._routes:
            if answer := await upstream.get(route):
                self._answers[route, callers.WITHOUT_CREDENTIALS] = _Answer(*answer)

    def _concerns(self, exchange: Exchange) -> bool:
        request = exchange.request
        if exchange.route not in self._routes or request.method != "GET":
            return False
        return not request.query_string and "Origin" not in request.headers

    def _caller(self, request: web.BaseRequest) -> bytes:
        if self._may_be_guarded:
            return callers.by_all_that_shows(request)
        return callers.by_credentials(request)
