"""The API server of a prefill engine."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from unittest.mock import patch
from weakref import WeakValueDictionary

from aiohttp import web
from cachetools import TTLCache
from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer
from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.runtime_context import get_disagg, get_serving
from typing_extensions import override

from llm_recover.engine.server import repeats
from llm_recover.errors import RecoverError
from llm_recover.resume.journal import Journal
from sglang_recover.server.disaggregation import rooms
from sglang_recover.server.disaggregation.transfers import Transfer

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_Result = TypeVar("_Result")

# Twice as long as SGLang lets a request wait for its peer.
_REMEMBERED_SECONDS = 600
_REMEMBERED_ROOMS = 1_000_000
_LISTEN_POLL_SECONDS = 0.002


class PrefillRole:
    def __init__(self, manager: TokenizerManager) -> None:
        self._manager: TokenizerManager = manager
        self._loop = asyncio.get_running_loop()
        self._name = secrets.token_hex(8)
        # By room: whether its KV was sent.
        self._outcomes: TTLCache[int, asyncio.Future[bool]]
        self._outcomes = TTLCache(_REMEMBERED_ROOMS, _REMEMBERED_SECONDS)
        self._open: WeakValueDictionary[int, Transfer] = WeakValueDictionary()

    async def listen(self) -> None:
        """The ranks register on this port as they take their role."""
        setup_routes = CommonKVBootstrapServer._setup_routes

        def add_ours(server: CommonKVBootstrapServer) -> None:
            setup_routes(server)
            server.app.router.add_get(rooms.ROUTE, self._tell_outcome)
            server.app.router.add_delete(rooms.ROUTE, self._hear_nobody_comes)

        port = get_disagg().disaggregation_bootstrap_port
        with patch.object(CommonKVBootstrapServer, "_setup_routes", add_ours):
            server = CommonKVBootstrapServer(get_serving().host, port)
        self._manager.bootstrap_server = server
        while not (server._runner and server._runner.addresses):
            if not server.thread.is_alive():  # SGLang would only log it
                raise RecoverError(f"cannot listen on the bootstrap port {port}")
            await asyncio.sleep(_LISTEN_POLL_SECONDS)

    def begin(
        self, journal: Journal, request: TokenizedGenerateReqInput, output: list[int]
    ) -> Transfer | None:
        room = request.bootstrap_room
        outcome = self._outcome(room)
        if outcome.done() and outcome.result():  # a room may be used again
            del self._outcomes[room]
            outcome = self._outcome(room)
        if repeats.count() or outcome.done():
            _settle(outcome, False)
            request.bootstrap_host = FAKE_BOOTSTRAP_HOST
            return None
        transfer = _Sending(self._manager, journal, request.rid, outcome)
        self._open[room] = transfer
        return transfer

    def _outcome(self, room: int) -> asyncio.Future[bool]:
        if room not in self._outcomes:
            self._outcomes[room] = self._loop.create_future()
        return self._outcomes[room]

    async def _was_sent(self, room: int) -> bool:
        return await asyncio.wait_for(asyncio.shield(self._outcome(room)), _REMEMBERED_SECONDS)

    async def _give_up(self, room: int) -> None:
        _settle(self._outcome(room), False)
        if transfer := self._open.get(room):
            transfer.abandon()

    # The bootstrap server has a thread of its own, in which these run.

    async def _tell_outcome(self, request: web.Request) -> web.StreamResponse:
        room = _room_of(request)
        response = web.StreamResponse(headers={rooms.ENGINE_HEADER: self._name})
        await response.prepare(request)
        with suppress(TimeoutError, ConnectionError):
            was_sent = await self._on_main_loop(self._was_sent(room))
            await response.write(rooms.SENT if was_sent else rooms.NOT_SENT)
        return response

    async def _hear_nobody_comes(self, request: web.Request) -> web.Response:
        await self._on_main_loop(self._give_up(_room_of(request)))
        return web.Response()

    async def _on_main_loop(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


class _Sending(Transfer):
    def __init__(
        self, manager: TokenizerManager, journal: Journal, rid: str, outcome: asyncio.Future[bool]
    ) -> None:
        super().__init__(manager, journal, rid)
        self._outcome = outcome

    @override
    def end(self) -> None:
        _settle(self._outcome, not self.has_failed)


def _settle(outcome: asyncio.Future[bool], was_sent: bool) -> None:
    if not outcome.done():
        outcome.set_result(was_sent)


def _room_of(request: web.Request) -> int:
    try:
        return int(request.match_info["room"])
    except ValueError:
        raise web.HTTPBadRequest(text="a room is a whole number") from None
