"""What runs in SGLang's detokenizer."""

from collections.abc import Callable
from typing import Any

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline, progress


def event_loop(original: Callable[[Any], None], detokenizer: Any) -> None:
    dispatch = detokenizer._request_dispatcher

    def watched_dispatch(message: object) -> Any:
        with progress.quick_task():
            return dispatch(message)

    detokenizer._request_dispatcher = watched_dispatch
    with lifeline.join(Role.DETOKENIZER).failures_reported():
        original(detokenizer)
