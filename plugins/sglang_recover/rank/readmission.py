"""Lets the requests that ran together on the last engine run together on this one.

SGLang admits a request only if there is room for all that it may still generate, and reserves ever
less for it as it runs. A full batch therefore does not fit when it comes back all at once, and some
of its streams would stand still until others have ended. So while a resumed request waits, only the
next few tokens count. If the pool runs out later, SGLang retracts, as the last engine would have.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.managers.scheduler_components import prefill_admission

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

_RESERVED_TOKENS = 16

# Not a weak set: all ranks must decide alike, whenever their garbage is collected.
_waiting: set[Req] = set()


def expect(request: Req) -> None:
    _waiting.add(request)


def choose_prefills(
    original: Callable[..., object], scheduler: Scheduler, *args: object, **kwargs: object
) -> object:
    if _waiting:
        queued = [*scheduler.grammar_manager.grammar_queue, *scheduler.waiting_queue]
        _waiting.intersection_update([*queued, scheduler.chunked_req])
    if not _waiting:
        return original(scheduler, *args, **kwargs)
    usual = prefill_admission.CLIP_MAX_NEW_TOKENS
    prefill_admission.CLIP_MAX_NEW_TOKENS = min(usual, _RESERVED_TOKENS)
    try:
        return original(scheduler, *args, **kwargs)
    finally:
        prefill_admission.CLIP_MAX_NEW_TOKENS = usual
