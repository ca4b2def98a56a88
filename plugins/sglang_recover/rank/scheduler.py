"""The hooks in a scheduler process. They hand everything to the process's `SchedulerRank`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import RpcReqInput, RpcReqOutput
from torch import nn

from llm_recover.engine import progress
from llm_recover.engine.rank.adapters import path_here
from llm_recover.engine.rank.gloo import one_thread_for_lone_groups
from llm_recover.system.units import GIB
from sglang_recover import rank_calls
from sglang_recover.rank import calls, events, host_cache, lmcache_client, seeds
from sglang_recover.rank.kept_kv import adapters, recording
from sglang_recover.rank.loader import SglangSource
from sglang_recover.rank.scheduler_rank import SchedulerRank

if TYPE_CHECKING:
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigResult, KVCacheConfigurator
    from sglang.srt.model_loader.loader import BaseModelLoader
    from sglang.srt.server_args import PortArgs, ServerArgs

_Original = Callable[..., Any]

_rank: SchedulerRank


def start(
    original: _Original, scheduler: Scheduler, server_args: ServerArgs, port_args: PortArgs
) -> None:
    global _rank
    _rank = SchedulerRank(scheduler, server_args)
    with _rank.lifeline.failures_reported(), one_thread_for_lone_groups():
        _rank.check_device()
        original(scheduler, server_args, port_args)
    host_cache.hold_back(scheduler)
    lmcache_client.hold_back(scheduler)
    _rank.memory.finish_start()


def run_event_loop(original: _Original, scheduler: Scheduler) -> None:
    with _rank.lifeline.failures_reported():
        if _rank.inherited:
            _rank.enter_warm_up()
        else:
            events.begin(scheduler, _rank.lifeline)
            _rank.keeper.begin()
        original(scheduler)


def run_batch(
    original: _Original, scheduler: Scheduler, batch: ScheduleBatch, *args: object, **kwargs: object
) -> object:
    progress.count_step()
    recording.begin_step(batch)
    return original(scheduler, batch, *args, **kwargs)


def admit(original: Callable[[Scheduler, Req], None], scheduler: Scheduler, request: Req) -> None:
    assignment = _rank.lifeline.assignment
    if assignment.keep_kv:
        adapters.name_by_contents(scheduler, request)
    seeds.sow(scheduler, request, assignment.secret)
    original(scheduler, request)


def read_adapter(
    original: _Original, config: object, path: str | None = None, *args: object, **kwargs: object
) -> None:
    is_spread = _rank.lifeline.assignment.rendezvous is not None
    original(config, path_here(path) if path and is_spread else path, *args, **kwargs)


def handle_rpc_request(
    original: _Original, scheduler: Scheduler, request: RpcReqInput
) -> RpcReqOutput | None:
    if not request.method.startswith(rank_calls.PREFIX):
        return original(scheduler, request)
    calls.take(_rank, _rank.lifeline, request)
    return None


def get_model_loader(original: _Original, *args: object, **kwargs: object) -> BaseModelLoader:
    loader = original(*args, **kwargs)
    stock_load = loader.load_model

    def load_model(*, model_config: ModelConfig, device_config: DeviceConfig) -> nn.Module:
        load = functools.partial(stock_load, model_config=model_config, device_config=device_config)
        return _rank.load(SglangSource(loader, model_config, load))

    loader.load_model = load_model
    return loader


def available_bytes(
    original: _Original, configurator: KVCacheConfigurator, free_before_load_gib: float
) -> int:
    if _rank.inherited:
        # The original sizes the recurrent state on its way, which must still happen.
        if with_state := _rank.inherited.bytes_with_state:
            configurator._handle_max_mamba_cache(with_state / GIB)
        return _rank.inherited.available_bytes
    _rank.memory.stock_kv_bytes = int(original(configurator, free_before_load_gib))
    return _rank.memory.stock_kv_bytes


def check_memory_balance(original: _Original, **free_memory: float) -> None:
    """Beside a primary, the ranks' GPUs need not have equal amounts free."""
    if not _rank.inherited:
        original(**free_memory)


def size_state(original: _Original, configurator: KVCacheConfigurator, room_gib: float) -> object:
    """Rounded to whole bytes, so that later engines can repeat this call exactly."""
    _rank.memory.bytes_with_state = round(room_gib * GIB)
    return original(configurator, _rank.memory.bytes_with_state / GIB)


def configure_kv(
    original: _Original, configurator: KVCacheConfigurator, **kwargs: object
) -> KVCacheConfigResult:
    return _rank.pools.build(configurator, functools.partial(original, configurator, **kwargs))


def init_memory_pools(original: _Original, scheduler: Scheduler) -> None:
    _rank.finish_load()
    original(scheduler)
    _rank.memory.finish_pools()


def build_tree(original: _Original, **kwargs: object) -> object:
    """Without a host pool or a store, which come with `SchedulerRank.recover_connect`."""
    with lmcache_client.left_out():
        return original(**{**kwargs, "enable_hierarchical_cache": False})


def settle_kv(original: _Original, *, tp_worker: TpModelWorker) -> None:
    _rank.memory.settle(tp_worker.model_runner)
    original(tp_worker=tp_worker)
