"""What runs in SGLang's detokenizer."""

from collections.abc import Callable
from typing import Any

from llm_recover.engine import lifeline


def event_loop(original: Callable[[Any], None], detokenizer: Any) -> None:
    with lifeline.join("detokenizer").failures_reported():
        original(detokenizer)
