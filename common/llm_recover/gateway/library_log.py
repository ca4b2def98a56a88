"""Keeps requests out of aiohttp's log, which would quote a malformed Authorization header."""

import logging

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

from llm_recover.system.tracebacks import without_message

_LOGGERS = ("aiohttp.server", "aiohttp.web", "aiohttp.websocket", "aiohttp.client")


def keep_requests_out() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_without_values)


def _without_values(record: logging.LogRecord) -> bool:
    """Only the library's own wording stays, and of an exception its type and frames."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | RequestPayloadError):
        record.msg = f"a request was not valid HTTP ({type(error).__name__})"
        record.levelno = logging.WARNING
        record.levelname = "WARNING"
    elif error:
        record.msg = f"a request failed with {without_message(error)}"
    record.args = None
    record.exc_info = None
    return True
