"""Recognises a request that is sent again, without keeping it."""

import secrets

import xxhash
from aiohttp import web

from llm_recover.gateway import callers

_SEED = secrets.randbits(64)


def digest_of(request: web.BaseRequest, body: bytearray) -> bytes:
    """The hash of what it asks is only a quick one. A caller can at worst confuse its own."""
    asked = xxhash.xxh3_128(ascii((request.method, request.raw_path)).encode(), _SEED)
    asked.update(body)
    return callers.by_credentials(request) + asked.digest()
