"""What runs in vLLM's engine core, the process that owns the scheduler."""

import math
import time
from collections.abc import Callable
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.request import RequestStatus

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from vllm_recover.rank.warm_up_blocks import Probe

# Among a request's trace headers, of which a client can set only the standard ones.
SEED_KEY = "llm-recover-output"

_probe: Probe | None = None
# Only a call shows that an idle worker's main thread lives, and after each it spins for a second.
_IDLE_WORKER_CHECK_SECONDS = 300
_workers_asked_at = -math.inf


def run_busy_loop(original: Callable[[Any], None], core: Any) -> None:
    line = lifeline.join(Role.CORE)
    lifeline.die_on_signals()
    with line.failures_reported():
        if line.assignment.is_shadow:
            _enter_warm_up(core, min(core.collective_rpc("recover_warm_up_blocks")))
        original(core)


def park(core: Any) -> None:
    """Called with no request left and the scheduler paused."""
    global _probe
    if _probe:
        _probe.leave()
        _probe = None
    core._reset_caches()
    core.collective_rpc("recover_park")


def promote(core: Any, timeout: float) -> dict[str, float]:
    began = time.perf_counter()
    core.collective_rpc("recover_back_kv", args=(timeout,))
    backed = time.perf_counter()
    core.resume_scheduler()
    return {"back_kv": backed - began, "resume": time.perf_counter() - backed}


def probe(core: Any) -> None:
    _enter_warm_up(core, min(core.collective_rpc("recover_warm_up")))
    core.resume_scheduler()


def has_work(core: Any) -> bool:
    """Requests that wait for their grammar to compile, or for the end of a pause, are not work."""
    global _workers_asked_at
    if not core.has_work() and time.monotonic() - _workers_asked_at > _IDLE_WORKER_CHECK_SECONDS:
        core.collective_rpc("recover_warm_up_blocks")
        _workers_asked_at = time.monotonic()
    compiling = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    waiting = sum(request.status is compiling for request in core.scheduler.requests.values())
    return bool(core.scheduler.get_num_unfinished_requests() > waiting)


def seed_request(original: Callable[[Any, Any], Any], core: Any, message: Any) -> Any:
    """Give a resumed request its earlier output, as if the scheduler had pre-empted it."""
    seed = (message.trace_headers or {}).pop(SEED_KEY, None)
    request, wave = original(core, message)
    if seed:
        request.append_output_token_ids([int(token) for token in seed.split()])
        # Only such a request may find its own output in the prefix cache.
        request.num_preemptions = 1
    return request, wave


def seed_grammar(original: Callable[[Any, Any], bool], scheduler: Any, request: Any) -> bool:
    was_compiling = request.status is RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    if not original(scheduler, request):
        return False
    seed = list(request.output_token_ids) if was_compiling else []
    if scheduler.structured_output_manager.accept_tokens(request, seed):
        return True
    scheduler.grammar_compile_error_reqs[request.request_id] = RequestError(
        code="validation_error", message="The grammar refuses the output so far."
    )
    return False


def _enter_warm_up(core: Any, backed_blocks: int) -> None:
    global _probe
    _probe = Probe(core.scheduler.kv_cache_manager, backed_blocks)
