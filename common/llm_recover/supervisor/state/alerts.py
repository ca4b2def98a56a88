"""What an operator should know and act on. `status` and the metrics show it."""

import logging

logger = logging.getLogger(__name__)


class Alerts:
    """At most one for each subject."""

    def __init__(self) -> None:
        self._by_subject: dict[str, str] = {}

    @property
    def raised(self) -> list[str]:
        return list(self._by_subject.values())

    def set(self, subject: str, text: str, retry_seconds: float | None = None) -> None:
        self._by_subject[subject] = text
        retry = "" if retry_seconds is None else f"; trying again in {retry_seconds:g} s"
        logger.error("%s%s", text, retry)

    def clear(self, subject: str) -> None:
        self._by_subject.pop(subject, None)
