"""Publishes the serving engine's KV events, on ports and under numbers that outlast it."""

import asyncio
import functools
import itertools
import logging
from collections import Counter, deque

import zmq
import zmq.asyncio

from llm_recover.contract.kv_events import Block, Change, EventPort, KvEvents
from llm_recover.errors import RecoverError
from llm_recover.system import tasks

logger = logging.getLogger(__name__)

_NUMBER_BYTES = 8
_END_OF_REPLAY = [b"", (-1).to_bytes(_NUMBER_BYTES, signed=True), b""]


class EventRelay:
    def __init__(self) -> None:
        self._publishers: dict[EventPort, _Publisher] = {}

    def publish(self, events: KvEvents) -> None:
        port = events.port
        if port not in self._publishers:
            try:
                self._publishers[port] = _Publisher(port, self._context)
            except zmq.ZMQError as error:
                raise RecoverError(f"its KV events cannot be published: {error}") from error
        self._publishers[port].publish(events)

    def announced(self, port: EventPort) -> list[Block]:
        publisher = self._publishers.get(port)
        return list(publisher.announced.elements()) if publisher else []

    async def close(self) -> None:
        for publisher in self._publishers.values():
            await publisher.close()

    @functools.cached_property
    def _context(self) -> zmq.asyncio.Context:
        context = zmq.asyncio.Context()
        context.linger = 0
        return context


class _Publisher:
    def __init__(self, port: EventPort, context: zmq.asyncio.Context) -> None:
        self.announced: Counter[Block] = Counter()
        self._topic = port.topic.encode()
        self._numbers = itertools.count()
        self._recent: deque[list[bytes]] = deque(maxlen=port.buffer_steps)
        self._replays: asyncio.Task[None] | None = None
        self._socket: zmq.Socket[bytes] = zmq.Socket(context, zmq.PUB)  # it never blocks
        self._socket.set_hwm(port.hwm)
        if port.binds:
            self._socket.bind(port.endpoint)
        else:
            self._socket.connect(port.endpoint)
        if port.replay_endpoint:
            requests = context.socket(zmq.ROUTER)
            requests.sndhwm = 2 * (port.buffer_steps + 1)  # ZeroMQ may count half as still unread
            requests.bind(port.replay_endpoint)
            self._replays = tasks.spawn(self._serve_replays(requests))

    def publish(self, events: KvEvents) -> None:
        frames = [self._topic, next(self._numbers).to_bytes(_NUMBER_BYTES), events.batch]
        self._socket.send_multipart(frames)
        self._recent.append(frames)
        for change in events.changes:
            self._note(change)

    async def close(self) -> None:
        self._socket.close()
        if self._replays:
            await tasks.cancel(self._replays)

    def _note(self, change: Change) -> None:
        if change.blocks is None:
            self.announced.clear()
        elif change.is_stored:
            self.announced.update(change.blocks)
        else:
            for block in change.blocks:
                self.announced[block] -= 1
                if self.announced[block] <= 0:
                    del self.announced[block]

    async def _serve_replays(self, requests: zmq.asyncio.Socket) -> None:
        with requests:
            while True:
                match await requests.recv_multipart():
                    case [client, _, first]:
                        await self._replay(requests, client, int.from_bytes(first))
                    case _:
                        logger.warning("a request for past KV events is malformed")

    async def _replay(self, requests: zmq.asyncio.Socket, client: bytes, first: int) -> None:
        wanted = [frames for frames in self._recent if int.from_bytes(frames[1]) >= first]
        for frames in [*wanted, _END_OF_REPLAY]:
            await requests.send_multipart([client, b"", *frames])
            await asyncio.sleep(0)  # requests have the same loop
