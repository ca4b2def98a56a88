"""Recognises a request that is sent again, without keeping it."""

import hashlib
import re
import secrets

import xxhash
from aiohttp import web

_CREDENTIAL = re.compile(rb"auth|api[-_]?key|token|cookie|secret", re.IGNORECASE)
_SEED = secrets.randbits(64)


def credentials_of(request: web.BaseRequest) -> list[tuple[bytes, bytes]]:
    headers = request.raw_headers
    return sorted((name.lower(), value) for name, value in headers if _CREDENTIAL.search(name))


def digest_of(request: web.BaseRequest, body: bytearray) -> bytes:
    """A body's hash is only a quick one, so a caller can at worst confuse its own requests."""
    head = ascii((request.method, request.raw_path, credentials_of(request)))
    return hashlib.sha256(head.encode()).digest() + xxhash.xxh3_128_digest(body, _SEED)
