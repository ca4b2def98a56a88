"""Makes a later engine on a GPU repeat the first one's start, with no room for a KV cache.

A step that it skipped would first run after its promotion, and compile or allocate under the
resumed requests. A timing that it took would be that of a GPU shared with a busy primary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import warmup

from vllm_recover import compat
from vllm_recover.patching import wrap

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

_STEP_COSTS = "step_costs"


def profile_run(worker: Worker) -> None:
    """Compiles the model and sizes the workspaces as vLLM's profile does, and measures nothing."""
    with (
        torch.inference_mode(),
        # Without the limit, a small tensor can pin the whole of an outgrown workspace.
        worker._scoped_allocator_max_split(gpu_worker._MAX_SPLIT_SIZE_MB),
        set_current_vllm_config(worker.vllm_config),
    ):
        worker.model_runner.profile_run(randomize_inputs=worker.randomize_dummy_inputs)
        compat.finish_profile_run(worker)
    torch.cuda.empty_cache()


@contextmanager
def full_size_warm_up(runner: GPUModelRunner) -> Iterator[None]:
    """vLLM's warm-up steps take the sizes that the whole cache allows, and all use its block 0."""
    assert runner.extensible_kv_cache is not None
    capacity = runner.extensible_kv_cache.capacity_blocks
    with (
        patch.object(warmup, "num_committable_kv_blocks", lambda runner: capacity),
        patch.object(warmup, "ensure_kv_cache_blocks", lambda runner, blocks: None),
        patch.object(runner.block_tables, "redirect_writes_to_null_block", True),
    ):
        yield


def record_step_costs(runner: GPUModelRunner, measurements: dict[str, Any]) -> None:
    """Adaptive verification chooses how many drafts to check by what a step costs."""

    def record(original: Callable[..., None], draft_curve: object, verify_curve: object) -> None:
        measurements[_STEP_COSTS] = [draft_curve, verify_curve]
        original(draft_curve, verify_curve)

    if runner.adaptive_verification is not None:
        wrap(runner.adaptive_verification, "set_cost_curves", record)


def inherit_step_costs(runner: GPUModelRunner, measurements: dict[str, Any]) -> None:
    def replace(original: Callable[..., None], draft_curve: object, verify_curve: object) -> None:
        original(*measurements[_STEP_COSTS])

    if _STEP_COSTS in measurements:
        wrap(runner.adaptive_verification, "set_cost_curves", replace)
