"""The hooks in a scheduler process. They hand everything to the process's `Rank`."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import control_request_all_gather_object

from llm_recover.engine import progress
from llm_recover.engine.rank.gloo import one_thread_for_lone_groups
from llm_recover.system.units import GIB
from sglang_recover import seeds
from sglang_recover.rank.loader import SglangSource
from sglang_recover.rank.rank import Rank

_Original = Callable[..., Any]

_rank: Rank


def start(original: _Original, scheduler: Any, server_args: Any, port_args: Any) -> None:
    global _rank
    _rank = Rank(scheduler, server_args)
    with _rank.lifeline.failures_reported(), one_thread_for_lone_groups():
        original(scheduler, server_args, port_args)
    _rank.memory.finish_start()


def run_event_loop(original: _Original, scheduler: Any) -> None:
    with _rank.lifeline.failures_reported():
        if _rank.inherited:
            _rank.enter_warm_up()
        original(scheduler)


def run_batch(original: _Original, *args: Any, **kwargs: Any) -> Any:
    progress.count_step()
    return original(*args, **kwargs)


def handle_rpc_request(original: _Original, scheduler: Any, request: Any) -> Any:
    """An exception in one of our calls is fatal, as it should be."""
    if not request.method.startswith("recover_"):
        return original(scheduler, request)
    if request.method == seeds.SEED_METHOD:
        return seeds.announce(**request.parameters)
    results = control_request_all_gather_object(
        getattr(_rank, request.method)(**request.parameters)
    )
    return RpcReqOutput(success=True, message=msgspec.json.encode(results).decode())


def get_model_loader(original: _Original, *args: Any, **kwargs: Any) -> Any:
    loader = original(*args, **kwargs)
    stock_load = loader.load_model

    def load_model(*, model_config: Any, device_config: Any) -> Any:
        load = functools.partial(stock_load, model_config=model_config, device_config=device_config)
        return _rank.load(SglangSource(loader, model_config, load))

    loader.load_model = load_model
    return loader


def available_bytes(original: _Original, configurator: Any, free_before_load_gib: float) -> int:
    if _rank.inherited:
        if with_state := _rank.inherited.bytes_with_state:
            configurator._handle_max_mamba_cache(with_state / GIB)
        return _rank.inherited.available_bytes
    _rank.memory.stock_kv_bytes = int(original(configurator, free_before_load_gib))
    return _rank.memory.stock_kv_bytes


def check_memory_balance(original: _Original, **free_memory: float) -> None:
    if not _rank.inherited:
        original(**free_memory)


def size_state(original: _Original, configurator: Any, room_gib: float) -> Any:
    _rank.memory.bytes_with_state = round(room_gib * GIB)
    return original(configurator, _rank.memory.bytes_with_state / GIB)


def configure_kv(original: _Original, configurator: Any, **kwargs: Any) -> Any:
    return _rank.pools.build(configurator, functools.partial(original, configurator, **kwargs))


def init_memory_pools(original: _Original, scheduler: Any) -> None:
    _rank.finish_load()
    original(scheduler)
    _rank.memory.finish_pools()


def settle_kv(original: _Original, *, tp_worker: Any) -> None:
    _rank.memory.settle(tp_worker.model_runner)
    original(tp_worker=tp_worker)
