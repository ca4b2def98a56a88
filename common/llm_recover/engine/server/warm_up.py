"""Takes an engine's first-request costs, such as imports and templates, before it is needed.

A refusal is fine: the model may have no chat template, or the user a guard of their own.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp
import msgspec

from llm_recover.engine.server import several
from llm_recover.resume.asgi import App, AsgiMessage, starting_with

logger = logging.getLogger(__name__)

_PROMPT = "Name three rivers and the seas that they flow into."
_DECODER_BODIES: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": _PROMPT, "temperature": 0, "stream": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": _PROMPT}], "stream": True},
}
_POOLING_BODIES: dict[str, dict[str, object]] = {
    "/v1/embeddings": {"input": _PROMPT},
    "/v1/rerank": {"query": _PROMPT, "documents": [_PROMPT]},
}
_CONNECT_ATTEMPTS = 600


@dataclass(frozen=True)
class Request:
    path: str
    body: Mapping[str, object]
    headers: Mapping[str, str] = field(default_factory=dict)


def for_decoder(extra: Mapping[str, object], headers: Mapping[str, str]) -> list[Request]:
    short = {**extra, "max_tokens": 2}
    return [Request(path, body | short, headers) for path, body in _DECODER_BODIES.items()]


def for_log_probabilities(extra: Mapping[str, object], headers: Mapping[str, str]) -> list[Request]:
    """For the first of them vLLM parses the whole tokenizer. No flag forbids a count of 0.

    For the likeliest tokens it compiles a kernel, once for one request and again for a batch.
    """
    body = {**extra, "max_tokens": 2, "temperature": 0}
    return [
        Request("/v1/completions", body | {"prompt": [_PROMPT] * batch, "logprobs": count}, headers)
        for batch, count in [(1, 0), (1, 1), (2, 1)]
    ]


def for_pooling(extra: Mapping[str, object], headers: Mapping[str, str]) -> list[Request]:
    return [Request(path, {**body, **extra}, headers) for path, body in _POOLING_BODIES.items()]


def key_header(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


async def send_warm_up_requests(
    socket: str, api_key: str | None, extra: Mapping[str, object]
) -> None:
    """For a decoder with one API server and one data-parallel rank."""
    await _over_socket(socket, for_decoder(extra, key_header(api_key)))


async def send(requests: list[Request], socket: str, application: App) -> None:
    """To this process's server. A socket that it shares could lead to another."""
    if not several.are_launched():
        await _over_socket(socket, requests)
        return
    await _until_listening(socket)
    for request in requests:
        await _call(application, request)


async def _over_socket(socket: str, requests: list[Request]) -> None:
    await _until_listening(socket)
    async with aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(socket),
        timeout=aiohttp.ClientTimeout(total=None),  # the supervisor has the deadline
    ) as session:
        for request in requests:
            url = f"http://localhost{request.path}"
            async with session.post(url, json=request.body, headers=request.headers) as response:
                await response.read()
                logger.debug("warm-up of %s: status %d", request.path, response.status)


async def _call(application: App, request: Request) -> None:
    headers = {"host": "localhost", "content-type": "application/json", **request.headers}
    scope = {
        "type": "http",
        "http_version": "1.1",
        "scheme": "http",
        "method": "POST",
        "path": request.path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }

    async def note(message: AsgiMessage) -> None:
        if "status" in message:
            logger.debug("warm-up of %s: status %d", request.path, message["status"])

    body = msgspec.json.encode(request.body)
    await application(scope, starting_with(body, asyncio.get_running_loop().create_future), note)


async def _until_listening(socket: str) -> None:
    for _ in range(_CONNECT_ATTEMPTS):
        try:
            _, writer = await asyncio.open_unix_connection(socket)
        except (ConnectionRefusedError, FileNotFoundError):
            await asyncio.sleep(0.05)
        else:
            writer.close()
            return
    raise TimeoutError(f"the engine's server does not listen on {socket}")
