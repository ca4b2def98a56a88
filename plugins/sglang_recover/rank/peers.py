"""The ranks that have the same requests as this one, and so divide one KV cache with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from sglang.srt.runtime_context import get_parallel

if TYPE_CHECKING:
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

_T = TypeVar("_T")


def cache_number() -> int:
    parallel = get_parallel()
    return int(parallel.attn_dp_rank if parallel.attn_dp_enabled else parallel.dp_rank or 0)


def are_several() -> bool:
    return bool(_groups())


def is_first() -> bool:
    return all(group.rank_in_group == 0 for group in _groups())


def gather(value: _T) -> list[_T]:
    """Each one's value. All must call it, as they must the next."""
    values = [value]
    for group in _groups():
        values = [each for some in group.all_gather_object(values) for each in some]
    return values


def from_first(value: _T) -> _T:
    for group in _groups():
        value = group.broadcast_object(value)
    return value


def running_requests(scheduler: Scheduler) -> list[Req]:
    """A pipeline has a batch for each of its stages."""
    batches = scheduler.running_mbs if get_parallel().pp_size > 1 else [scheduler.running_batch]
    return [request for batch in batches for request in batch.reqs]


def _groups() -> list[GroupCoordinator]:
    parallel = get_parallel()
    groups = [parallel.world_group]  # each copy of the model has its own
    if parallel.attn_dp_enabled:
        groups = [parallel.attn_tp_group, parallel.attn_cp_group, parallel.pp_group]
    return [group for group in groups if group.world_size > 1]
