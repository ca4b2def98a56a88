"""One scheduler process: its weights, its KV cache, and the calls that the agent makes to it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import torch
from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
from sglang.srt.runtime_context import get_device, get_parallel
from torch import nn

from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline, progress
from llm_recover.engine.rank.devices import refuse_exclusive_mode
from llm_recover.engine.rank.models import Models
from llm_recover.engine.rank.weights import RankWeights
from llm_recover.errors import RecoverError, UsageError
from sglang_recover import connections
from sglang_recover.rank import events, host_cache, kv, lmcache_client, loader, peers, roles
from sglang_recover.rank.kept_kv.keeper import Keeper
from sglang_recover.rank.memory import GpuRankMemory, RankMemory
from sglang_recover.rank_calls import RankCalls

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger("sglang.recover")


class SchedulerRank(RankCalls):
    """It is made before the scheduler is initialised, and so before any process group exists."""

    def __init__(self, scheduler: Scheduler, server_args: ServerArgs) -> None:
        self._scheduler: Scheduler = scheduler
        self._server_args = server_args
        place = _own_place()
        parallel = get_parallel()
        self._world_rank: int = place.pp * parallel.tp_size + place.tp
        self._number: int = place.dp * parallel.pp_size * parallel.tp_size + self._world_rank
        self.lifeline = lifeline.join(Role.SCHEDULER, place)
        self._assignment = self.lifeline.assignment
        self.inherited: KvPlan | None = self._assignment.inherited_kv(self._number)
        self._device = _own_device()
        self._on_gpu = self._device.type == "cuda"
        self.pools = kv.Pools(self._device)
        self.keeper = Keeper(scheduler, self.pools, self.lifeline)
        self.memory: RankMemory
        if self._on_gpu:
            self.memory = GpuRankMemory(
                self.pools, self.keeper, self.inherited, self._device, self._assignment
            )
        else:
            self.memory = RankMemory(self.pools, self.keeper, self.inherited)
        self._has_target = False

    def check_device(self) -> None:
        """Before the scheduler makes its CUDA context, which would fail with only "busy"."""
        if self._on_gpu:
            # Imported late: a machine without a GPU need not have the CUDA bindings.
            from llm_recover.memory.cuda import visible_gpus

            refuse_exclusive_mode(self._assignment, visible_gpus()[self._device.index])

    def load(self, source: loader.SglangSource) -> nn.Module:
        """The target model comes first, and then any draft model."""
        is_target = not self._has_target
        if is_target:
            self._open_weights(source)
        model = self._models.next(source)
        # SGLang takes the weights' size from the fall in free memory. A first engine that attaches
        # sees none, and must be told. Later engines are shown the first one's free memory.
        if is_target and not (self._weights.shared.is_writer or self.inherited):
            source.loader.preloaded_weights_bytes = self._weights.shared.nbytes
        if not (self._on_gpu or self._server_args.enable_torch_compile):
            progress.count_layers(model)
        return model

    def finish_load(self) -> None:
        self._models.finish()
        self.memory.finish_load(self._weights.shared.nbytes, self._weights.shared.is_writer)

    def enter_warm_up(self) -> None:
        """For a shadow, once. Promotion puts back what this changes in the scheduler."""
        scheduler: Scheduler = self._scheduler
        self._serving_input_limit: int = scheduler.max_req_input_len
        self._serving_sleeper: IdleSleeper | None = scheduler.idle_sleeper
        self._admit_only_warm_up()
        self.keeper.rehearse()
        # Without a sleeper an idle scheduler spins. The other ranks block until rank 0 wakes.
        scheduler.idle_sleeper = None
        if self._world_rank == 0:
            scheduler.idle_sleeper = IdleSleeper([scheduler.ipc_channels.recv_from_tokenizer])

    def recover_plan(self) -> RankPlan:
        return RankPlan(self._weights.plan, self.memory.plan)

    def recover_is_idle(self) -> bool:
        return bool(self._scheduler.is_fully_idle())

    def recover_has_work(self) -> bool:
        scheduler: Scheduler = self._scheduler
        if roles.waits_for_peer(scheduler):
            return False
        queued = scheduler.waiting_queue or peers.running_requests(scheduler)
        return bool(queued and not scheduler.pause_state.paused)

    def recover_warm_up(self) -> None:
        self.pools.back_warm_up_pages()
        self._admit_only_warm_up()

    def recover_park(self) -> None:
        if not self._scheduler.flush_cache(empty_cache=False):
            raise RecoverError("the scheduler is not idle")
        # Now every prompt is too long. A pause would do as well, but a paused scheduler spins.
        self._scheduler.max_req_input_len = 0
        self.pools.park()

    def recover_promote(self, timeout: float, verdict: int) -> Promotion:
        self.memory.promote()
        events.begin(self._scheduler, self.lifeline)
        promotion = self.keeper.take_over(timeout, KvVerdict(verdict))
        self._scheduler.max_req_input_len = self._serving_input_limit
        self._scheduler.idle_sleeper = self._serving_sleeper
        return promotion

    def recover_connect(self, typed_names: dict[str, str]) -> None:
        if connections.has_host_pool():
            host_cache.attach(self._scheduler)
        if connections.has_lmcache():
            lmcache_client.attach(self._scheduler, typed_names)
        roles.take_role(self._scheduler)

    def recover_forget_peer(self, address: str) -> None:
        roles.forget_peer(self._scheduler, address)

    def _open_weights(self, target: loader.SglangSource) -> None:
        self.memory.begin_load()
        checkpoint = loader.describe_checkpoint(target.loader, target.model_config, self._device)
        group = get_parallel().world_group.cpu_group
        self._weights = RankWeights(self.lifeline, checkpoint, self._device, group, self._number)
        self._models = Models(self._weights, self._assignment.run_loader, logger)
        self._has_target = True

    def _admit_only_warm_up(self) -> None:
        longest = kv.warm_up_prompt_tokens(self._scheduler.model_config)
        self._scheduler.max_req_input_len = min(self._serving_input_limit, longest)
        self.pools.hand_out_first_rows()


def _own_place() -> Place:
    parallel = get_parallel()
    # Data-parallel attention only divides a TP group, in which each rank has its own number.
    if parallel.attn_dp_enabled or parallel.dp_rank is None:
        return Place(pp=parallel.pp_rank, tp=parallel.tp_rank)
    return Place(dp=parallel.dp_rank, pp=parallel.pp_rank, tp=parallel.tp_rank)


def _own_device() -> torch.device:
    settings = get_device()
    if settings.device == "cuda":
        return torch.device("cuda", settings.gpu_id)
    if settings.device == "cpu":
        return torch.device("cpu")
    raise UsageError(f"recovery needs an NVIDIA GPU or a CPU, not {settings.device}")
