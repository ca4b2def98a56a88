"""All that differs between the supported releases of vLLM. No other module asks for a version."""

from __future__ import annotations

import argparse
from importlib import metadata
from typing import TYPE_CHECKING

from llm_recover.coupling.declaration import release_of

if TYPE_CHECKING:
    from starlette.datastructures import State
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu_worker import Worker

if release_of(metadata.version("vllm")) == "0.35":
    from vllm.model_executor.model_loader.weight_cache import protocol, utils

    def finish_profile_run(worker: Worker) -> None:
        """This release's profile is the run alone."""

    def shares_model_with_peers(args: argparse.Namespace) -> bool:
        return False

    def chat_template_of(state: State) -> object:
        return state.online_renderer.chat_template

    def check_transfers(scheduler: Scheduler) -> None:
        """This release has no checksums for them."""

else:
    from vllm.preload import protocol, utils

    def finish_profile_run(worker: Worker) -> None:
        worker._reserve_dbo_workspaces()

    def shares_model_with_peers(args: argparse.Namespace) -> bool:
        return args.model_share_config is not None

    def chat_template_of(state: State) -> object:
        return state.engine_client.renderer.chat_template_config.chat_template

    def check_transfers(scheduler: Scheduler) -> None:
        from vllm.distributed.kv_transfer.kv_checksum.scheduler import KVChecksumScheduler

        scheduler.kv_checksum = KVChecksumScheduler.create(
            scheduler.vllm_config, scheduler.kv_cache_manager, scheduler.connector
        )


WeightCacheKey = protocol.WeightCacheKey
export_model_attrs = utils.export_model_attrs
