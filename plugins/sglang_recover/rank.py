"""One scheduler process: its weights, its KV cache, and the calls that the agent makes to it."""

import logging
from typing import Any

import msgspec
import torch
from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
from sglang.srt.runtime_context import get_device, get_parallel

from llm_recover.engine import gpu, lifeline, progress
from llm_recover.engine.budget import Budget
from llm_recover.engine.control import KvPlan, RankPlan
from llm_recover.engine.kv import ParkableKv
from llm_recover.engine.models import Models
from llm_recover.engine.weights import RankWeights
from llm_recover.errors import RecoverError, UsageError
from sglang_recover import budget, kv, loader

logger = logging.getLogger("sglang.recover")


class Rank:
    def __init__(self, scheduler: Any, server_args: Any) -> None:
        self._scheduler, self._server_args = scheduler, server_args
        self._rank: int = get_parallel().tp_rank
        self.lifeline = lifeline.join(f"scheduler of rank {self._rank}")
        self._assignment = self.lifeline.assignment
        self.inherited: KvPlan | None = self._assignment.inherited_kv(self._rank)
        if get_device().device not in ("cuda", "cpu"):
            raise UsageError(f"recovery needs an NVIDIA GPU or a CPU, not {get_device().device}")
        self._on_gpu = get_device().device == "cuda"
        self._device = torch.device(f"cuda:{get_device().gpu_id}" if self._on_gpu else "cpu")
        self._used_before = gpu.used_by_device() if self._on_gpu else {}
        self._budget: Budget | None = None
        self._plan = self.inherited or KvPlan(0, 0)
        self.kv = ParkableKv(self._device)
        self.parkable_pools: list[Any] = []
        self.bytes_with_state = 0
        self._has_target = False

    def load(self, source: loader.Source) -> Any:
        is_target = not self._has_target
        if is_target:
            self._open_weights(source)
        model = self.models.next(source)
        if is_target and not self._weights.shared.is_writer:
            source.loader.preloaded_weights_bytes = self._weights.shared.nbytes
        if not (self._on_gpu or self._server_args.enable_torch_compile):
            progress.count_layers(model)
        return model

    def settle_kv_bytes(self, configurator: Any, free_before_load_gib: float, stock: int) -> int:
        """The first engine's KV budget, given what stock SGLang would take."""
        if self._on_gpu:
            self._budget = budget.divide(
                configurator,
                self._server_args,
                self._assignment,
                self._device,
                free_before_load_gib=free_before_load_gib,
                stock_kv_bytes=stock,
                weight_bytes=self._weights.shared.nbytes,
                context_bytes=self._context_bytes,
            )
        self._plan = KvPlan(self._budget.kv if self._budget else stock, 0)
        return self._plan.available_bytes

    def back_new_pools(self, slots: int) -> None:
        if self.inherited:
            if slots != self.inherited.blocks:
                raise RecoverError(
                    f"this engine has {slots} KV slots; the first had {self.inherited.blocks}"
                )
            return
        self.kv.back()
        self._plan = KvPlan(
            self._plan.available_bytes, slots, bytes_with_state=self.bytes_with_state
        )
        if self._budget:
            self._leave_room_for_shadows(self._budget)

    def enter_probe(self) -> None:
        scheduler = self._scheduler
        self._when_serving = scheduler.max_req_input_len, scheduler.idle_sleeper
        self._admit_only_probes()
        if self._rank == 0:  # the other ranks wait for it
            scheduler.idle_sleeper = IdleSleeper([scheduler.ipc_channels.recv_from_tokenizer])

    # The agent's calls.

    def recover_plan(self) -> Any:
        return msgspec.to_builtins(RankPlan(self._weights.plan, self._plan))

    def recover_is_idle(self) -> bool:
        return bool(self._scheduler.is_fully_idle())

    def recover_has_work(self) -> bool:
        scheduler = self._scheduler
        queued = scheduler.waiting_queue or not scheduler.running_batch.is_empty()
        return bool(queued and not scheduler.pause_state.paused)

    def recover_probe(self) -> None:
        self.kv.back_probe()
        self._admit_only_probes()

    def recover_park(self) -> None:
        if not self._scheduler.flush_cache(empty_cache=False):
            raise RecoverError("the scheduler is not idle")
        self._scheduler.max_req_input_len = 0  # it admits nothing, but unlike a pause it sleeps
        self.kv.park()

    def recover_promote(self, timeout: float) -> None:
        self.kv.back(timeout)
        if self._on_gpu:
            gpu.limit_allocator(self._device, self._plan.serving_allocator_limit)
        self._scheduler.max_req_input_len, self._scheduler.idle_sleeper = self._when_serving

    def _open_weights(self, target: loader.Source) -> None:
        if self._on_gpu:
            self._context_bytes = gpu.context_bytes(self._device, self._used_before)
            if self._assignment.beside_primary:
                gpu.limit_allocator(self._device, self._plan.shadow_allocator_limit)
        checkpoint = loader.describe_checkpoint(target.loader, target.model_config, self._device)
        group = get_parallel().world_group.cpu_group
        self._weights = RankWeights(self.lifeline, checkpoint, self._device, group)
        self.models = Models(self._weights, self._assignment.run_loader, logger)
        self._has_target = True

    def _admit_only_probes(self) -> None:
        self._scheduler.max_req_input_len = min(self._when_serving[0], kv.PROBE_PROMPT_TOKENS)

    def _leave_room_for_shadows(self, divided: Budget) -> None:
        """SGLang sets no cap, and torch's cache would grow into the shadows' share."""
        free = torch.cuda.mem_get_info(self._device)[0]
        limit = (
            torch.cuda.memory_reserved(self._device) + free - divided.shadows * divided.per_shadow
        )
        gpu.limit_allocator(self._device, limit)
        self._plan = msgspec.structs.replace(
            self._plan,
            shadow_allocator_limit=divided.shadow_allocator_limit,
            serving_allocator_limit=limit,
        )
        capped = self.kv.nbytes < 0.99 * divided.kv  # by --max-total-tokens
        alone = self.kv.nbytes if capped else divided.kv_without_shadows
        logger.info("Memory budget: %s", divided.summary(self.kv.nbytes, alone))
