"""Calls every scheduler from the API server, and gathers the replies. `rank_calls` says how."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import zmq
import zmq.asyncio
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.runtime_context import get_parallel

from llm_recover.engine.lifeline import Lifeline
from sglang_recover.rank_calls import CALL_NUMBER, Reply, reply_address

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_Result = TypeVar("_Result")


class Schedulers:
    """Only one of an engine's API servers may have it."""

    def __init__(self, manager: TokenizerManager, line: Lifeline) -> None:
        self._manager: TokenizerManager = manager
        self._line = line
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Queue[Reply]] = {}  # for each call that is awaited
        self._socket = zmq.asyncio.Context().socket(zmq.PULL)
        address = reply_address(line.assignment, to_bind=True)
        self._socket.ipv6 = "[" in address
        self._socket.bind(address)
        self._receiver = asyncio.create_task(self._receive())

    async def call(self, method: Callable[..., _Result], **parameters: object) -> list[_Result]:
        """Run a method of `RankCalls` in every scheduler, and return the results by place."""
        replies = await self._ask(method, parameters, None)
        return [_result(method, reply) for reply in replies]

    async def call_by_cache(
        self, method: Callable[..., _Result], **parameters: float
    ) -> list[list[_Result]]:
        replies = await self._ask(method, parameters, None)
        caches = sorted({reply.cache for reply in replies})
        return [[_result(method, r) for r in replies if r.cache == cache] for cache in caches]

    async def call_copy(self, method: Callable[..., _Result], dp: int) -> list[_Result]:
        """All run it, but only those of this copy of the model are waited for."""
        return [_result(method, reply) for reply in await self._ask(method, {}, dp)]

    async def _ask(
        self, method: Callable[..., object], parameters: Mapping[str, object], dp: int | None
    ) -> list[Reply]:
        parallel = get_parallel()
        copies = parallel.dp_size if dp is None else 1
        number = next(self._numbers)
        arriving = self._replies[number] = asyncio.Queue()
        numbered = {**parameters, CALL_NUMBER: number}
        replies: list[Reply] = []
        try:
            request = RpcReqInput(method=method.__name__, parameters=numbered)
            self._manager._dispatch_to_scheduler(request)
            while len(replies) < copies * parallel.pp_size * parallel.tp_size:
                reply = await arriving.get()
                if dp in (None, reply.place.dp):
                    replies.append(reply)
        finally:
            del self._replies[number]
        return sorted(replies, key=lambda reply: reply.place)

    async def _receive(self) -> None:
        with self._line.failures_reported():
            while True:
                message = await self._socket.recv()
                secret = self._line.assignment.secret.encode()  # a clone has a new one
                if not secrets.compare_digest(message[: len(secret)], secret):
                    continue
                reply = msgspec.msgpack.decode(message[len(secret) :], type=Reply)
                if reply.call in self._replies:
                    self._replies[reply.call].put_nowait(reply)


def _result(method: Callable[..., _Result], reply: Reply) -> _Result:
    result_type: Any = method.__annotations__["return"]
    result: _Result = msgspec.msgpack.decode(reply.result, type=result_type)
    return result
