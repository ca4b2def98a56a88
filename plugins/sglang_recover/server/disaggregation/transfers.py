"""What the API servers of both roles do with a request whose transfer may fail."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from http import HTTPStatus
from typing import TYPE_CHECKING

from fastapi import HTTPException
from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST

from llm_recover.engine.server import repeats
from llm_recover.resume.journal import Journal
from sglang_recover.server.outputs import Output

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager

# After so many, the client gets the error.
_MOST_REPEATS = 8


def has_peer(request: TokenizedGenerateReqInput) -> bool:
    has_host = request.bootstrap_host not in (None, FAKE_BOOTSTRAP_HOST)
    return has_host and request.bootstrap_room is not None


class Transfer:
    def __init__(self, manager: TokenizerManager, journal: Journal, rid: str) -> None:
        self.state: ReqState = manager.rid_to_state[rid]
        self.has_failed = True  # until there is output
        self._manager: TokenizerManager = manager
        self._journal = journal
        self._rid = rid
        self._may_repeat = repeats.count() < _MOST_REPEATS
        self._is_abandoned = False

    def abandon(self) -> None:
        """The request ends here, and comes again."""
        if not (self.state.finished or self.state.abort_sent):
            self._is_abandoned = True
            self._manager.abort_request(self._rid)

    def end(self) -> None:
        """Once the request has ended, however."""

    async def outputs(self, live: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
        try:
            async with aclosing(live):
                async for output in live:
                    finish = output["meta_info"]["finish_reason"] or {}
                    if finish.get("type") == "abort":
                        self._repeat_if_it_may_help(finish.get("status_code"))
                    else:
                        self.has_failed = False
                    yield output
        except HTTPException as error:  # how an abort ends a request that is not streamed
            self._repeat_if_it_may_help(error.status_code)
            raise
        finally:
            self.end()

    def _repeat_if_it_may_help(self, status: int | None) -> None:
        """SGLang ends a request with status 500 when its transfer fails."""
        is_lost = status == HTTPStatus.INTERNAL_SERVER_ERROR and self.has_failed
        if self._may_repeat and (self._is_abandoned or is_lost):
            self._journal.ask_for_repeat()
