"""Carries out the API server's calls in a scheduler, and replies. `rank_calls` says how."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
import zmq
from sglang.srt.runtime_context import get_parallel

from llm_recover.engine.lifeline import Lifeline
from sglang_recover.rank import peers
from sglang_recover.rank_calls import CALL_NUMBER, RankCalls, Reply, reply_address

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import RpcReqInput
    from sglang.srt.managers.scheduler import Scheduler

_until_end_of_turn: list[Callable[[], None]] = []


def take(rank: RankCalls, line: Lifeline, request: RpcReqInput) -> None:
    """An exception in a call ends the scheduler."""
    run = functools.partial(_run, rank, line, request)
    if get_parallel().pp_size > 1:
        _until_end_of_turn.append(run)
    else:
        run()


def finish_turn(original: Callable[[Scheduler], None], scheduler: Scheduler) -> None:
    original(scheduler)
    while _until_end_of_turn:
        _until_end_of_turn.pop(0)()


def _run(rank: RankCalls, line: Lifeline, request: RpcReqInput) -> None:
    parameters = dict(request.parameters)
    number = parameters.pop(CALL_NUMBER)
    result = msgspec.msgpack.encode(getattr(rank, request.method)(**parameters))
    reply = Reply(number, line.place, peers.cache_number(), msgspec.Raw(result))
    _socket(line).send(line.assignment.secret.encode() + msgspec.msgpack.encode(reply))


@functools.cache
def _socket(line: Lifeline) -> zmq.Socket[Any]:
    address = reply_address(line.assignment)
    socket: zmq.Socket[Any] = zmq.Context.instance().socket(zmq.PUSH)
    socket.ipv6 = "[" in address
    socket.connect(address)
    return socket
