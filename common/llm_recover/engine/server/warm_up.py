"""Takes an engine's first-request costs, such as imports and templates, before it is needed."""

import asyncio
import logging
from collections.abc import Mapping

import aiohttp

logger = logging.getLogger(__name__)

_PROMPT = "Name three rivers and the seas that they flow into."
_REQUESTS: dict[str, dict[str, object]] = {
    # For its first log-probabilities vLLM parses the whole tokenizer. No flag forbids a count of 0.
    "/v1/completions": {"prompt": _PROMPT, "temperature": 0, "logprobs": 0, "stream": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": _PROMPT}], "stream": True},
}
_CONNECT_ATTEMPTS = 600


async def send_warm_up_requests(
    socket: str, api_key: str | None, extra: Mapping[str, object]
) -> None:
    """A refusal is fine: the model may have no chat template, or the user a guard of their own."""
    await _until_listening(socket)
    async with aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(socket),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=None),  # the supervisor has the deadline
    ) as session:
        for path, body in _REQUESTS.items():
            request = {**body, **extra, "max_tokens": 2}
            async with session.post(f"http://localhost{path}", json=request) as response:
                await response.read()
                logger.debug("warm-up of %s: status %d", path, response.status)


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
