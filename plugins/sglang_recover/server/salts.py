"""With --disable-radix-cache, lets a resumed request find its own KV slots, and no other's.

The scheduler keeps slots under their cache salt. So each generation gets a secret one.
"""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_memory

from llm_recover.resume.journal import Track

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput


def isolate(request: TokenizedGenerateReqInput) -> None:
    """A client's own salt means nothing without the radix cache, and two could be equal."""
    if get_memory().disable_radix_cache:
        request.cache_salt = secrets.token_hex(16)


def pass_on(track: Track[Any], request: TokenizedGenerateReqInput) -> None:
    if not get_memory().disable_radix_cache:
        return
    first_name = track.first_name(request.rid)
    first_salt = track.journal.settle(f"the salt of {first_name}", request.cache_salt)
    if track.past:  # or else its client would be told of cached tokens
        request.cache_salt = first_salt
