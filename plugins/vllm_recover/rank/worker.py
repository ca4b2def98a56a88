"""What the CUDA and the CPU worker have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
from typing_extensions import override
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from llm_recover.contract.control import Assignment
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline, progress
from llm_recover.engine.kv.pages import KvPages
from llm_recover.engine.rank.adapters import path_here
from llm_recover.engine.rank.gloo import one_thread_for_lone_groups
from llm_recover.engine.rank.models import Models
from llm_recover.engine.rank.weights import RankWeights
from vllm_recover import coupling, patching, refusals
from vllm_recover.connectors import dormant, kinds, names
from vllm_recover.rank import warm_up_blocks
from vllm_recover.rank.block_bytes import BlockBytes
from vllm_recover.rank.calls import WorkerCalls
from vllm_recover.rank.loader import describe_checkpoint, loading_through

if TYPE_CHECKING:
    import torch
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

    _Output: TypeAlias = ModelRunnerOutput | AsyncModelRunnerOutput

logger = init_logger("vllm.recover")


def place_of(rank: int, parallel: ParallelConfig) -> Place:
    """vLLM numbers a data-parallel rank's workers one pipeline stage after the other.

    Prefill context parallelism counts towards `tp`, so that no two workers share a place.
    """
    workers_per_stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    stage, within_stage = divmod(rank, workers_per_stage)
    return Place(dp=parallel.data_parallel_index, pp=stage, tp=within_stage)


def find_adapter(original: Callable[[str], str], lora_path: str) -> str:
    return original(path_here(lora_path))


class RecoverableWorker(Worker, WorkerCalls):
    device: torch.device  # from `init_device` on
    block_bytes: BlockBytes  # once it serves

    def __init__(self, *, vllm_config: VllmConfig, rank: int, **kwargs: Any) -> None:
        self.lifeline = lifeline.join(Role.WORKER, place_of(rank, vllm_config.parallel_config))
        self.is_ready = False
        self.pages: KvPages | None = None  # once it serves
        super().__init__(vllm_config=vllm_config, rank=rank, **kwargs)
        self._number = self.lifeline.place.dp * self.parallel_config.world_size + rank
        self.inherited = self.assignment.inherited_kv(self._number)
        if self.assignment.rendezvous and self.lora_config:
            patching.apply(coupling.IN_WORKERS_ON_SEVERAL_HOSTS)
        if self.distributed_init_method.startswith("file://"):
            self.lifeline.report_leftover(self.distributed_init_method.removeprefix("file://"))

    @property
    def assignment(self) -> Assignment:
        return self.lifeline.assignment

    @override
    def init_device(self) -> None:
        with one_thread_for_lone_groups():
            super().init_device()

    @override
    def load_model(self, **kwargs: Any) -> None:
        checkpoint = describe_checkpoint(self.vllm_config)
        group = get_world_group().cpu_group
        self.weights = RankWeights(self.lifeline, checkpoint, self.device, group, self._number)
        models = Models(self.weights, self.assignment.run_loader, logger)
        with loading_through(models, self.vllm_config):
            super().load_model(**kwargs)
        if self.model_config.enforce_eager:
            progress.count_layers(self.get_model())

    @override
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self.inherited and self.assignment.is_candidate:
            blocks = kv_cache_config.num_blocks
            self.inherited = msgspec.structs.replace(self.inherited, blocks=blocks)
        refusals.check_kv_cache(kv_cache_config.kv_cache_groups)
        blocks = warm_up_blocks.count_blocks(kv_cache_config.kv_cache_groups, self.vllm_config)
        self.warm_up_count: int = min(blocks, kv_cache_config.num_blocks)
        kinds.import_libraries(self.vllm_config.kv_transfer_config)
        with dormant.in_worker():
            super().initialize_from_config(kv_cache_config)

    # vLLM passes only one rank's exceptions to the core, so these three report their own.

    @override
    def execute_model(self, scheduler_output: SchedulerOutput) -> _Output | None:
        if scheduler_output.total_num_scheduled_tokens:
            progress.count_step()
        with self.lifeline.failures_reported():
            output: _Output | None = super().execute_model(scheduler_output)
        return output

    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> _Output:
        with self.lifeline.failures_reported():
            output: _Output = super().sample_tokens(grammar_output)
        return output

    @override
    def execute_dummy_batch(self) -> object:
        """An idle rank of data-parallel experts steps along with the busy ones."""
        progress.count_step()
        with self.lifeline.failures_reported():
            return super().execute_dummy_batch()

    def recover_plan(self) -> object:
        lifeline.die_on_signals()
        self.is_ready = True
        return msgspec.to_builtins(RankPlan(self.weights.plan, self.inherited or self.kv_plan()))

    @override
    def shutdown(self) -> None:
        if self.is_ready:  # before that, the engine's own message is the better one
            self.lifeline.report_fatal("is shutting down")
        if self.pages:  # vLLM frees the addresses, and does not know of these pages
            self.pages.drop()
        super().shutdown()

    def recover_zero_kv(self) -> None:
        assert self.pages is not None
        self.pages.zero()

    def recover_zero_all_but(self, kept: list[int]) -> None:
        self.block_bytes.zero_all_but(kept)

    def recover_checksums(self, blocks: list[int]) -> object:
        with self.lifeline.failures_reported():
            return self.block_bytes.checksums(blocks)

    def recover_connect(self, engine_id: str, typed_names: dict[str, str]) -> None:
        assert self.vllm_config.kv_transfer_config is not None
        self.vllm_config.kv_transfer_config.engine_id = engine_id
        with (
            set_current_vllm_config(self.vllm_config),
            names.as_typed(self.vllm_config, typed_names),
        ):
            self.create_connector()
            self.notify_kv_cache_ready()

    def recover_warm_up_blocks(self) -> int:
        return self.warm_up_count

    def recover_release(self) -> None:
        """Only a worker on a GPU holds anything of the kind."""

    @abstractmethod
    def create_connector(self) -> None:
        """What `dormant` has left out of the start."""

    @abstractmethod
    def kv_plan(self) -> KvPlan:
        """What this rank of the first engine has settled."""
