"""Stands in for vLLM's ZeroMQ publisher of KV events. The supervisor has its ports.

The table has no tokens, so adopted blocks cannot be announced anew. Instead subscribers are told to
forget those that were announced and are not kept.
"""

import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import msgspec
from typing_extensions import override
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import (
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EventBatch,
    EventPublisher,
    KVEventBatch,
    ZmqEventPublisher,
)
from vllm.v1.core.kv_cache_utils import (
    BlockHashWithGroupId,
    get_block_hash,
    get_group_id,
    maybe_convert_block_hash,
)
from vllm.v1.core.sched.scheduler import Scheduler

from llm_recover.contract.kv_events import (
    Announced,
    Block,
    Change,
    EventPort,
    KvEvents,
    ListAnnounced,
)
from llm_recover.engine.kv.events import EventSender
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.server.questions import ask_supervisor
from llm_recover.errors import RecoverError

_Event: TypeAlias = BlockStored | BlockRemoved | AllBlocksCleared


def create_publisher(
    original: Callable[..., EventPublisher], config: object, data_parallel_rank: int = 0
) -> EventPublisher:
    if isinstance(config, KVEventsConfig) and config.enable_events and config.publisher == "zmq":
        return Publisher(config, data_parallel_rank)
    return original(config, data_parallel_rank)


def begin(scheduler: Scheduler, line: Lifeline) -> None:
    """Once the scheduler has taken the KV cache over."""
    publisher = scheduler.kv_event_publisher
    if isinstance(publisher, Publisher):
        manager = scheduler.kv_cache_manager
        manager.take_events()  # those of its warm-up and its parking
        publisher.begin(line, [block.block_hash for block in manager.block_pool.blocks])


class Publisher(EventPublisher):
    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        endpoint = cast(str, ZmqEventPublisher.offset_endpoint_port(config.endpoint, rank))
        replay = ZmqEventPublisher.offset_endpoint_port(config.replay_endpoint, rank)
        ours = dataclasses.replace(config, endpoint=endpoint, replay_endpoint=replay)
        super().__init__(rank, ours)
        binds = ZmqEventPublisher._is_bind_endpoint(endpoint)
        self._port = EventPort(endpoint, binds, replay, ours.topic, ours.buffer_steps, ours.hwm)
        self._rank = rank
        self._sender = EventSender(config.max_queue_size)

    def begin(self, line: Lifeline, keys: Sequence[BlockHashWithGroupId | None]) -> None:
        self._sender.open(line)
        self._sender.send(lambda: self._encode(time.time(), self._forget_all_but(keys)))

    @override
    def publish(self, events: EventBatch) -> None:
        self._sender.send(functools.partial(self._encode, events.ts, events.events))

    @override
    def shutdown(self) -> None:
        """Its thread ends with the process."""

    def _encode(self, moment: float, events: list[_Event]) -> KvEvents:
        batch = msgspec.msgpack.encode(KVEventBatch(moment, events, self._rank))
        return KvEvents(self._port, batch, [_change_of(event) for event in events])

    def _forget_all_but(self, keys: Sequence[BlockHashWithGroupId | None]) -> list[_Event]:
        kept = {_block_of(key) for key in keys if key}
        if not kept:
            return [AllBlocksCleared()]
        try:
            announced = ask_supervisor(ListAnnounced(self._port), Announced).blocks
        except (RecoverError, OSError):  # to know too little only costs a router some hits
            return [AllBlocksCleared()]
        lost = defaultdict(list)
        for medium, group, block_hash in announced:
            if (medium, group, block_hash) not in kept:
                lost[medium, group].append(block_hash)
        return [BlockRemoved(hashes, medium, group) for (medium, group), hashes in lost.items()]


def _block_of(key: BlockHashWithGroupId) -> Block:
    return MEDIUM_GPU, get_group_id(key), maybe_convert_block_hash(get_block_hash(key))


def _change_of(event: _Event) -> Change:
    if isinstance(event, AllBlocksCleared):
        return Change(None)
    blocks: list[Block] = [(event.medium, event.group_idx, each) for each in event.block_hashes]
    return Change(blocks, is_stored=isinstance(event, BlockStored))
