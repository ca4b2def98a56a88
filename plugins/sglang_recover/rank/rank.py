"""One scheduler process: its weights, its KV cache, and the calls that the agent makes to it."""

import logging
from typing import Any

import msgspec
import torch
from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
from sglang.srt.runtime_context import get_device, get_parallel

from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline, progress
from llm_recover.engine.rank.models import Models
from llm_recover.engine.rank.weights import RankWeights
from llm_recover.errors import RecoverError, UsageError
from sglang_recover.rank import kv, loader
from sglang_recover.rank.memory import GpuMemory, Memory

logger = logging.getLogger("sglang.recover")


class Rank:
    def __init__(self, scheduler: Any, server_args: Any) -> None:
        self._scheduler, self._server_args = scheduler, server_args
        self._rank: int = get_parallel().tp_rank
        self.lifeline = lifeline.join(Role.SCHEDULER, Place(tp=self._rank))
        self._assignment = self.lifeline.assignment
        self.inherited: KvPlan | None = self._assignment.inherited_kv(self._rank)
        if get_device().device not in ("cuda", "cpu"):
            raise UsageError(f"recovery needs an NVIDIA GPU or a CPU, not {get_device().device}")
        self._on_gpu = get_device().device == "cuda"
        self._device = torch.device(f"cuda:{get_device().gpu_id}" if self._on_gpu else "cpu")
        self.pools = kv.Pools(self._device)
        self.memory = (
            GpuMemory(self.pools, self.inherited, self._device, self._assignment)
            if self._on_gpu
            else Memory(self.pools, self.inherited)
        )
        self._has_target = False

    def load(self, source: loader.SglangSource) -> Any:
        is_target = not self._has_target
        if is_target:
            self._open_weights(source)
        model = self.models.next(source)
        # A later engine sees free memory fall as the first did.
        if is_target and not (self._weights.shared.is_writer or self.inherited):
            source.loader.preloaded_weights_bytes = self._weights.shared.nbytes
        if not (self._on_gpu or self._server_args.enable_torch_compile):
            progress.count_layers(model)
        return model

    def finish_load(self) -> None:
        self.models.finish()
        self.memory.finish_load(self._weights.shared.nbytes, self._weights.shared.is_writer)

    def enter_warm_up(self) -> None:
        scheduler = self._scheduler
        self._when_serving = scheduler.max_req_input_len, scheduler.idle_sleeper
        self._admit_only_warm_up()
        if self._rank == 0:  # the other ranks wait for it
            scheduler.idle_sleeper = IdleSleeper([scheduler.ipc_channels.recv_from_tokenizer])

    # The agent's calls.

    def recover_plan(self) -> Any:
        return msgspec.to_builtins(RankPlan(self._weights.plan, self.memory.plan))

    def recover_is_idle(self) -> bool:
        return bool(self._scheduler.is_fully_idle())

    def recover_has_work(self) -> bool:
        scheduler = self._scheduler
        queued = scheduler.waiting_queue or not scheduler.running_batch.is_empty()
        return bool(queued and not scheduler.pause_state.paused)

    def recover_warm_up(self) -> None:
        self.pools.back_warm_up_pages()
        self._admit_only_warm_up()

    def recover_park(self) -> None:
        if not self._scheduler.flush_cache(empty_cache=False):
            raise RecoverError("the scheduler is not idle")
        self._scheduler.max_req_input_len = 0  # it admits nothing, but unlike a pause it sleeps
        self.pools.park()

    def recover_promote(self, timeout: float) -> None:
        self.memory.promote(timeout)
        self._scheduler.max_req_input_len, self._scheduler.idle_sleeper = self._when_serving

    def _open_weights(self, target: loader.SglangSource) -> None:
        self.memory.begin_load()
        checkpoint = loader.describe_checkpoint(target.loader, target.model_config, self._device)
        group = get_parallel().world_group.cpu_group
        self._weights = RankWeights(self.lifeline, checkpoint, self._device, group)
        self.models = Models(self._weights, self._assignment.run_loader, logger)
        self._has_target = True

    def _admit_only_warm_up(self) -> None:
        self._scheduler.max_req_input_len = min(self._when_serving[0], kv.WARM_UP_PROMPT_TOKENS)
        self.pools.hand_out_first_rows()
