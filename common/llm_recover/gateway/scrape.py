"""`/metrics`: the serving engine's, if it has any, and then ours. A scrape is never held."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web

from llm_recover.gateway.headers import end_to_end, target
from llm_recover.gateway.upstream import Upstream

# Well within Prometheus's usual 10 s, so that our metrics arrive while an engine hangs.
_ENGINE_TIMEOUT_SECONDS = 3
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


async def scrape(
    request: web.BaseRequest, upstream: Upstream | None, ours: Callable[[], bytes]
) -> web.Response:
    theirs = b""
    if upstream:
        with suppress(aiohttp.ClientError, TimeoutError):
            answer, body = await _ask(request, upstream)
            if answer.status in _DENIED:  # whatever guards the engine's metrics guards ours
                headers = end_to_end(answer.headers)
                return web.Response(status=answer.status, headers=headers, body=body)
            if answer.status == HTTPStatus.OK and answer.content_type == "text/plain":
                theirs = body.rstrip(b"\n") + b"\n"
    return web.Response(body=theirs + ours(), headers={"Content-Type": _TEXT_FORMAT})


async def _ask(
    request: web.BaseRequest, upstream: Upstream
) -> tuple[aiohttp.ClientResponse, bytes]:
    url, headers = target(request)
    # Only the plain text format can be continued.
    headers["Accept"] = _TEXT_FORMAT
    headers.popall("Accept-Encoding", None)
    async with asyncio.timeout(_ENGINE_TIMEOUT_SECONDS):
        answer = await upstream.session.get(url, headers=headers, allow_redirects=False)
        with upstream.reading(answer):
            return answer, await answer.read()
