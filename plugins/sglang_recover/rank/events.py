"""Stands in for SGLang's ZeroMQ publisher of KV events. The supervisor has its ports.

An engine that takes over clears its subscribers' view. Its tree then announces what it adopts.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from sglang.srt.disaggregation.kv_events import (
    AllBlocksCleared,
    EventBatch,
    EventPublisher,
    KVEventBatch,
    KVEventsConfig,
    ZmqEventPublisher,
)
from sglang.srt.runtime_context import get_memory
from typing_extensions import override

from llm_recover.contract.kv_events import EventPort, KvEvents
from llm_recover.engine.kv.events import EventSender
from llm_recover.engine.lifeline import Lifeline

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_SIGNS_OF_BINDING = ("*", "::", "0.0.0.0", "ipc://")


def create_publisher(
    original: Callable[..., EventPublisher], factory: type, config: str, attn_dp_rank: int = 0
) -> EventPublisher:
    settings = KVEventsConfig.from_cli(config)
    if settings.publisher == "zmq":
        return Publisher(settings, attn_dp_rank)
    return original(factory, config, attn_dp_rank)


def begin(scheduler: Scheduler, line: Lifeline) -> None:
    """Before the scheduler takes the KV cache over."""
    publisher = scheduler.kv_events_publisher.kv_event_publisher
    if isinstance(publisher, Publisher):
        scheduler.tree_cache.take_events()  # those of its warm-up and its parking
        publisher.begin(line)


class Publisher(EventPublisher):
    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        endpoint = ZmqEventPublisher.offset_endpoint_port(config.endpoint, rank)
        replay = ZmqEventPublisher.offset_endpoint_port(config.replay_endpoint, rank)
        binds = config.bind
        if binds is None:
            binds = any(sign in endpoint for sign in _SIGNS_OF_BINDING)
        self._port = EventPort(
            endpoint, binds, replay, config.topic, config.buffer_steps, config.hwm
        )
        self._rank = rank
        self._sender = EventSender(config.max_queue_size)

    def begin(self, line: Lifeline) -> None:
        self._sender.open(line)
        self._sender.send(functools.partial(self._encode, time.time(), [AllBlocksCleared()]))

    @override
    def publish(self, events: EventBatch) -> None:
        # Without the radix cache, what is adopted lies under secret salts, and nobody can hit it.
        if not get_memory().disable_radix_cache:
            self._sender.send(functools.partial(self._encode, events.ts, events.events))

    @override
    def shutdown(self) -> None:
        """Its thread ends with the process."""

    def _encode(self, moment: float, events: list[object]) -> KvEvents:
        batch = KVEventBatch(moment, events, self._rank)
        return KvEvents(self._port, msgspec.msgpack.encode(batch), changes=[])
