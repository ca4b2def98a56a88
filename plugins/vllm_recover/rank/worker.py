"""What the CUDA and the CPU worker have in common. The core calls the `recover_*` methods."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from llm_recover.contract.control import Assignment
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline, progress
from llm_recover.engine.rank.gloo import one_thread_for_lone_groups
from llm_recover.engine.rank.models import Models
from llm_recover.engine.rank.weights import RankWeights
from vllm_recover.rank import warm_up_blocks
from vllm_recover.rank.loader import describe_checkpoint, loading_through

logger = init_logger("vllm.recover")


class RecoverableWorker(Worker, ABC):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.lifeline = lifeline.join(Role.WORKER, Place(tp=kwargs["rank"]))
        self.is_ready = False
        super().__init__(*args, **kwargs)
        self.inherited = self.assignment.inherited_kv(self.rank)
        if self.distributed_init_method.startswith("file://"):
            self.lifeline.report_leftover(self.distributed_init_method.removeprefix("file://"))

    @property
    def assignment(self) -> Assignment:
        return self.lifeline.assignment

    def init_device(self) -> None:
        with one_thread_for_lone_groups():
            super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        checkpoint = describe_checkpoint(self.vllm_config)
        group = get_world_group().cpu_group
        self.weights = RankWeights(self.lifeline, checkpoint, self.device, group)
        models = Models(self.weights, self.assignment.run_loader, logger)
        with loading_through(models, self.vllm_config):
            super().load_model(**kwargs)
        if self.model_config.enforce_eager:
            progress.count_layers(self.get_model())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        blocks = warm_up_blocks.count_blocks(kv_cache_config.kv_cache_groups, self.vllm_config)
        self.warm_up_count: int = min(blocks, kv_cache_config.num_blocks)
        super().initialize_from_config(kv_cache_config)

    # Only one rank's exceptions reach the core. The others' would leave it waiting.

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            progress.count_step()
        with self.lifeline.failures_reported():
            return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with self.lifeline.failures_reported():
            return super().sample_tokens(*args, **kwargs)

    def recover_plan(self) -> Any:
        """Asked for when the engine is otherwise ready."""
        lifeline.die_on_signals()
        self.is_ready = True
        return msgspec.to_builtins(RankPlan(self.weights.plan, self.inherited or self.kv_plan()))

    def shutdown(self) -> None:
        if self.is_ready:  # before that, the engine's own message is the better one
            self.lifeline.report_fatal("is shutting down")
        super().shutdown()

    def recover_warm_up_blocks(self) -> int:
        return self.warm_up_count

    @abstractmethod
    def kv_plan(self) -> KvPlan:
        """What this rank of the first engine has settled."""

    @abstractmethod
    def recover_park(self) -> None: ...

    def recover_release(self) -> None:
        """Give up what a snapshot cannot hold."""

    @abstractmethod
    def recover_warm_up(self) -> int:
        """Undo `recover_release` and back the first blocks. Returns how many."""

    @abstractmethod
    def recover_back_kv(self, timeout: float) -> None: ...
