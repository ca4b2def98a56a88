"""The API server of a decode engine."""

from __future__ import annotations

import asyncio
import logging
import secrets
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING

import aiohttp
import msgspec
from sglang.srt.runtime_context import get_disagg, get_serving
from sglang.srt.utils.network import NetworkAddress
from typing_extensions import override

from llm_recover.engine.server import repeats, warm_up
from llm_recover.resume.journal import Journal
from llm_recover.system import tasks
from sglang_recover.rank_calls import RankCalls
from sglang_recover.server.disaggregation import own_prefill, rooms
from sglang_recover.server.disaggregation.transfers import Transfer
from sglang_recover.server.schedulers import Schedulers

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05
_PEER_SECONDS = 300  # as long as SGLang waits for a transfer
_ROOM_BITS = 63
_ANY_RANK = "prefill_dp_rank=-1&prefill_cp_rank=-1&target_tp_rank=-1&target_pp_rank=-1"
_UNKNOWN_ENGINE = ""


class DecodeRole:
    def __init__(self, manager: TokenizerManager, schedulers: Schedulers) -> None:
        self._manager: TokenizerManager = manager
        self._schedulers = schedulers
        self._engines: dict[str, str] = {}  # the last one seen at each bootstrap address
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None)
        )

    def begin(
        self, journal: Journal, request: TokenizedGenerateReqInput, output: list[int]
    ) -> Transfer:
        """`output` is what earlier engines have generated."""
        port = request.bootstrap_port or get_disagg().disaggregation_bootstrap_port
        peer = NetworkAddress(request.bootstrap_host, port)
        transfer = _Receiving(self._manager, journal, request.rid)
        if repeats.count():
            tasks.spawn(self._give_up(peer, request.bootstrap_room))
            request.bootstrap_room = secrets.randbits(_ROOM_BITS)
            body = own_prefill.body(journal, transfer.state.obj, request, output)
            transfer.asking = tasks.spawn(self._ask_for_prefill(peer, body, transfer))
        transfer.watching = tasks.spawn(self._watch(peer, request.bootstrap_room, transfer))
        return transfer

    async def _watch(self, peer: NetworkAddress, room: int, transfer: Transfer) -> None:
        while not (transfer.state.output_ids or transfer.state.finished):
            try:
                async with self._session.get(_url_of(peer, room)) as answer:
                    if answer.status != HTTPStatus.OK:  # it is not protected
                        return
                    self._note_engine(peer, answer.headers[rooms.ENGINE_HEADER])
                    outcome = await answer.read()
            except aiohttp.ClientError:
                self._engines.setdefault(peer.to_host_port_str(), _UNKNOWN_ENGINE)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if outcome == rooms.NOT_SENT and not transfer.state.output_ids:
                transfer.abandon()
            return

    def _note_engine(self, peer: NetworkAddress, engine: str) -> None:
        """SGLang notices only a server that is away for two heartbeats."""
        address = peer.to_host_port_str()
        if self._engines.setdefault(address, engine) != engine:
            self._engines[address] = engine
            tasks.spawn(self._forget(address))

    async def _forget(self, address: str) -> None:
        await self._schedulers.call(RankCalls.recover_forget_peer, address=address)

    async def _give_up(self, peer: NetworkAddress, room: int) -> None:
        with suppress(TimeoutError, aiohttp.ClientError):
            await self._until_answered("DELETE", _url_of(peer, room))

    async def _ask_for_prefill(self, peer: NetworkAddress, body: bytes, transfer: Transfer) -> None:
        headers = {"content-type": "application/json", **warm_up.key_header(get_serving().api_key)}
        try:
            about = await self._until_answered("GET", f"{peer.to_url()}/route?{_ANY_RANK}")
            server = NetworkAddress(peer.host, msgspec.json.decode(about)["prefill_http_port"])
            url = f"{server.to_url()}/generate"
            async with self._session.post(url, data=body, headers=headers) as answer:
                answer.raise_for_status()
                await answer.read()
        except (TimeoutError, aiohttp.ClientError) as error:
            logger.error("the prefill server at %s did not prefill again: %s", peer.host, error)
            if not transfer.state.output_ids:
                transfer.abandon()

    async def _until_answered(self, method: str, url: str) -> bytes:
        """The prefill server may be failing over too."""
        async with asyncio.timeout(_PEER_SECONDS):
            while True:
                with suppress(aiohttp.ClientConnectionError):
                    async with self._session.request(method, url) as answer:
                        if answer.status != HTTPStatus.SERVICE_UNAVAILABLE:
                            answer.raise_for_status()
                            return await answer.read()
                await asyncio.sleep(_RETRY_SECONDS)


class _Receiving(Transfer):
    watching: asyncio.Task[None]
    asking: asyncio.Task[None] | None = None

    @override
    def end(self) -> None:
        self.watching.cancel()
        if self.asking and self.has_failed:
            self.asking.cancel()


def _url_of(peer: NetworkAddress, room: int) -> str:
    return f"{peer.to_url()}{rooms.ROUTE.format(room=room)}"
