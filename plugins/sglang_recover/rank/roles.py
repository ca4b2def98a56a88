"""A scheduler runs as an ordinary one until it is told to take its role."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from sglang.srt.disaggregation.role_switch import PdRoleSwitchRestart
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
from sglang.srt.runtime_context import get_disagg

from sglang_recover import connections

if TYPE_CHECKING:
    from sglang.srt.disaggregation.decode import DecodePreallocQueue, DecodeRequest
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

_has_role = False
_resumed: WeakSet[Req] = WeakSet()  # until the turn comes to ask for their prefill


def init_without_role(original: Callable[[Scheduler], None], scheduler: Scheduler) -> None:
    if not (connections.is_disaggregated() and scheduler.is_initializing):
        original(scheduler)
        return
    backend = TransferBackend(get_disagg().disaggregation_transfer_backend)
    get_kv_class(backend, KVClassType.MANAGER)  # its import would otherwise delay a promotion
    with get_disagg().override(disaggregation_mode="null"):
        original(scheduler)


def run_loops(original: Callable[[Scheduler], None], scheduler: Scheduler) -> None:
    """The first loop ends as it does for SGLang's own change of roles."""
    global _has_role
    if not connections.is_disaggregated():
        original(scheduler)
        return
    try:
        with get_disagg().override(disaggregation_mode="null", enable_pd_role_switch=True):
            original(scheduler)
    except PdRoleSwitchRestart:
        scheduler.init_disaggregation()
        _has_role = True
        if is_decoding():
            _leave_prefills_to_api_server(scheduler.disagg_decode_prealloc_queue)
        original(scheduler)


def _leave_prefills_to_api_server(queue: DecodePreallocQueue) -> None:
    """For resumed requests. SGLang's own call would lack their adapters and the API key."""
    submit = queue._submit_prefill_recompute

    def submit_unless_resumed(waiting: DecodeRequest) -> None:
        if waiting.req in _resumed:
            _resumed.remove(waiting.req)
        else:
            submit(waiting)

    queue._submit_prefill_recompute = submit_unless_resumed


def take_role(scheduler: Scheduler) -> None:
    """After the current call. Only a scheduler that has a role to take looks at this."""
    scheduler._event_loop_should_restart = True


def is_decoding() -> bool:
    return _has_role and get_disagg().disaggregation_mode == "decode"


def enqueue_resumed(scheduler: Scheduler, request: Req) -> None:
    """As after a retraction, so that the transfer brings no first token."""
    _resumed.add(request)
    scheduler.invariant_checker.expect_output(request)
    if scheduler._set_or_validate_priority(request):
        scheduler.disagg_decode_prealloc_queue.add(request, is_rebootstrap=True)
        request.time_stats.set_decode_prealloc_queue_entry_time()


def waits_for_peer(scheduler: Scheduler) -> bool:
    """A prefill scheduler's memory is taken until its transfers end."""
    return _has_role and bool(scheduler.disagg_prefill_transfer_queue)


def forget_peer(scheduler: Scheduler, address: str) -> None:
    """The requests that wait for it fail."""
    scheduler.disagg_decode_prealloc_queue.kv_manager._handle_node_failure(address)
