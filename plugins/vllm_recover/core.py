"""What runs in vLLM's engine core, the process that owns the scheduler.

The API server calls the `recover_*` functions, as methods of the core. vLLM's own parking (sleep
mode, /checkpoint/*) cannot serve: it excludes other features, releases the communicators, opens
routes that we would have to hide, and does not run on a CPU.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import cast

import msgspec
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.request import Request, RequestStatus

from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline
from llm_recover.engine.kv.table import borrow_table
from vllm_recover.connectors import kinds
from vllm_recover.kv import connection, events, exposure
from vllm_recover.kv.pools import Pools
from vllm_recover.kv.recorder import Recorder
from vllm_recover.kv.takeover import Takeover
from vllm_recover.patching import wrap
from vllm_recover.rank.calls import WorkerCalls
from vllm_recover.rank.warm_up_blocks import WarmUpLimit

# The trace header that carries a resumed request's output. A client can set only standard ones.
SEED_KEY = "llm-recover-output"

# Only a call shows that an idle worker's main thread lives, and after each it spins for a second.
_IDLE_WORKER_CHECK_SECONDS = 300
# The first engine gives its own KV pages back, and waits this long for GMS to get as many.
_FIRST_POOL_SECONDS = 60

_warm_up_limit: WarmUpLimit | None = None
_workers_asked_at = -math.inf


def add_utility_methods() -> None:
    methods = recover_promote, recover_connect, recover_park, recover_warm_up, recover_has_work
    for method in methods:
        setattr(EngineCoreProc, method.__name__, method)


def recover_promote(core: EngineCoreProc, timeout: float, verdict: int) -> object:
    """Answers with a `Promotion`, as plain data."""
    promotion = _take_over_kv(core, timeout, KvVerdict(verdict))
    began = time.perf_counter()
    core.resume_scheduler()
    promotion.phases["resume"] = time.perf_counter() - began
    must_connect = _scheduler_of(core).connector is not None
    return msgspec.to_builtins(msgspec.structs.replace(promotion, must_connect=must_connect))


def recover_connect(core: EngineCoreProc, typed_names: dict[str, str]) -> None:
    scheduler = _scheduler_of(core)
    if scheduler.connector is not None:
        connection.connect(core, scheduler, typed_names)


def recover_park(core: EngineCoreProc) -> None:
    """Called with no request left and the scheduler paused."""
    global _warm_up_limit
    if _warm_up_limit:
        _warm_up_limit.lift()
        _warm_up_limit = None
    core._reset_caches(reset_connector=False)
    core.collective_rpc(WorkerCalls.recover_park.__name__)


def recover_warm_up(core: EngineCoreProc) -> None:
    core.collective_rpc(WorkerCalls.recover_warm_up.__name__)
    _limit_to_warm_up_blocks(core)
    core.resume_scheduler()


def recover_has_work(core: EngineCoreProc) -> bool:
    """Requests that wait for their grammar to compile, or for the end of a pause, are not work."""
    global _workers_asked_at
    if not core.has_work() and time.monotonic() - _workers_asked_at > _IDLE_WORKER_CHECK_SECONDS:
        core.collective_rpc(WorkerCalls.recover_warm_up_blocks.__name__)  # any cheap call will do
        _workers_asked_at = time.monotonic()
    scheduler = _scheduler_of(core)
    if scheduler.connector is not None:  # any other may wait for a peer, or for blocks that one has
        return bool(scheduler.running)
    compiling = [request for request in scheduler.requests.values() if _awaits_grammar(request)]
    return bool(scheduler.get_num_unfinished_requests() > len(compiling))


def run_busy_loop(original: Callable[[EngineCoreProc], None], core: EngineCoreProc) -> None:
    line = lifeline.join(Role.CORE, Place(dp=core.vllm_config.parallel_config.data_parallel_index))
    lifeline.die_on_signals()
    with line.failures_reported():
        if line.assignment.is_shadow:
            _limit_to_warm_up_blocks(core)
        else:
            _take_over_kv(core, _FIRST_POOL_SECONDS, KvVerdict.EMPTY)
        original(core)


def seed_request(
    original: Callable[[EngineCoreProc, EngineCoreRequest], tuple[Request, int]],
    core: EngineCoreProc,
    message: EngineCoreRequest,
) -> tuple[Request, int]:
    """Give a resumed request its earlier output, as if the scheduler had pre-empted it."""
    seed = None
    if message.trace_headers and SEED_KEY in message.trace_headers:
        headers = dict(message.trace_headers)
        seed = headers.pop(SEED_KEY)
        message.trace_headers = headers
    request, wave = original(core, message)
    if seed:
        _add_output(request, [int(token) for token in seed.split()])
    return request, wave


def seed_grammar(
    original: Callable[[Scheduler, Request], bool], scheduler: Scheduler, request: Request
) -> bool:
    """Returns whether the request may now be scheduled."""
    was_compiling = _awaits_grammar(request)
    if not original(scheduler, request):
        return False
    seed = list(request.output_token_ids) if was_compiling else []
    if scheduler.structured_output_manager.accept_tokens(request, seed):
        return True
    scheduler.grammar_compile_error_reqs[request.request_id] = RequestError(
        code="validation_error", message="The grammar refuses the output so far."
    )
    return False


def _take_over_kv(core: EngineCoreProc, timeout: float, verdict: KvVerdict) -> Promotion:
    line = lifeline.join(Role.CORE)
    promotion = _map_kv(core, line, timeout, verdict)
    events.begin(_scheduler_of(core), line)
    return promotion


def _map_kv(
    core: EngineCoreProc, line: lifeline.Lifeline, timeout: float, verdict: KvVerdict
) -> Promotion:
    scheduler = _scheduler_of(core)
    if not line.assignment.keep_kv:
        return Takeover(scheduler, Pools(core.model_executor)).without_keeping(timeout)
    lease = kinds.seconds_of_peers_reading(core.vllm_config.kv_transfer_config)
    if not lease:
        return _keep_kv(core, Pools(core.model_executor), line, timeout, verdict)
    blocks = scheduler.kv_cache_manager.block_pool.num_gpu_blocks
    offers = borrow_table(f"offers of DP {line.place.dp}", blocks, exposure.COLUMNS)
    pools = exposure.ExposedPools(core.model_executor, offers)
    promotion = _keep_kv(core, pools, line, timeout, verdict)
    exposure.Exposure(scheduler, pools, lease)
    return promotion


def _keep_kv(
    core: EngineCoreProc, pools: Pools, line: lifeline.Lifeline, timeout: float, verdict: KvVerdict
) -> Promotion:
    takeover = Takeover(_scheduler_of(core), pools)
    borrow = functools.partial(borrow_table, f"blocks of DP {line.place.dp}")
    promotion = takeover.keeping(timeout, verdict, borrow)
    if takeover.recorder:
        when_idle = functools.partial(_when_idle, core, takeover.recorder)
        wrap(core, "_notify_idle_state_callbacks", when_idle)
        wrap(core, "execute_dummy_batch", when_idle)
    return promotion


def _when_idle(core: EngineCoreProc, recorder: Recorder, original: Callable[[], None]) -> None:
    if not (core.scheduler.has_requests() or core.batch_queue):
        recorder.catch_up()
    original()


def _add_output(request: Request, tokens: list[int]) -> None:
    request.append_output_token_ids(tokens)
    # Only a pre-empted request may find its own output in the prefix cache.
    request.num_preemptions = 1
    params = request.sampling_params
    if params and params.prompt_logprobs is not None:  # its journal has them
        params.prompt_logprobs = None
        request.prefix_cache_hit_limit = None


def _awaits_grammar(request: Request) -> bool:
    return request.status is RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


def _limit_to_warm_up_blocks(core: EngineCoreProc) -> None:
    global _warm_up_limit
    counts: list[int] = core.collective_rpc(WorkerCalls.recover_warm_up_blocks.__name__)
    _warm_up_limit = WarmUpLimit(_scheduler_of(core).kv_cache_manager, min(counts))


def _scheduler_of(core: EngineCoreProc) -> Scheduler:
    """vLLM declares only an interface, with less than its schedulers have."""
    return cast(Scheduler, core.scheduler)
