"""What runs in SGLang's detokenizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline, progress

if TYPE_CHECKING:
    from sglang.srt.managers.detokenizer_manager import DetokenizerManager


def event_loop(
    original: Callable[[DetokenizerManager], None], detokenizer: DetokenizerManager
) -> None:
    dispatch = detokenizer._request_dispatcher

    def watched_dispatch(message: object) -> object:
        with progress.quick_task():
            return dispatch(message)

    detokenizer._request_dispatcher = watched_dispatch
    with lifeline.join(Role.DETOKENIZER).failures_reported():
        original(detokenizer)
