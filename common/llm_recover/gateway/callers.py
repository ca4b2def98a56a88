"""Tells callers apart by a digest, so that no credential is kept."""

import hashlib
import re

from aiohttp import web

ADMISSION_SECONDS = 3600  # as long as an engine may take to start
REMEMBERED_CALLERS = 256

_CREDENTIAL = re.compile(rb"auth|api[-_]?key|token|cookie|secret", re.IGNORECASE)


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


WITHOUT_CREDENTIALS = _digest([])


def by_credentials(request: web.BaseRequest) -> bytes:
    headers = request.raw_headers
    found = [(name.lower(), value) for name, value in headers if _CREDENTIAL.search(name)]
    return _digest(sorted(found))


def by_all_that_shows(request: web.BaseRequest) -> bytes:
    """All that a user's middleware could go by."""
    return _digest((request.remote, request.raw_path, sorted(request.raw_headers)))
