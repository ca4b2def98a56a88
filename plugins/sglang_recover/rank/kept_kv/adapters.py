"""Names a request's LoRA adapter, in its cache key, as every engine of the replica would."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_recover.contract.pins import name_in

if TYPE_CHECKING:
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler


def name_by_contents(scheduler: Scheduler, request: Req) -> None:
    """Equal pinned paths mean equal weights. Without one the id stays, and no successor has it."""
    if request.lora_id is None:
        return
    loaded = scheduler.tp_worker.model_runner.lora_manager.lora_refs
    adapter: LoRARef | None = loaded.get(request.lora_id)
    if adapter is not None and name_in(adapter.lora_path) != adapter.lora_path:
        lasting_id = adapter.deterministic_id(adapter.lora_name, adapter.lora_path)
        request.extra_key = request.extra_key.replace(request.lora_id, lasting_id)
