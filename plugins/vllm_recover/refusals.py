"""What cannot work with recovery, refused by name before it can do harm."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm import envs

from llm_recover.contract.pins import name_in
from llm_recover.engine.refusals import (
    CONNECTS,
    NO_CANARY,
    NOT_BUILT,
    OFFLOADS,
    OWN_MEMORY,
    OWN_PROCESSES,
    PYTHON_SERVER,
    WRITES_WEIGHTS,
    Row,
    event_rows,
    refuse,
)
from llm_recover.engine.server import speech
from vllm_recover.connectors import kinds

if TYPE_CHECKING:
    from vllm.config import KVEventsConfig, ModelConfig
    from vllm.v1.kv_cache_interface import KVCacheGroup

_STATIC_SINKS = (
    "a model with static attention sinks",
    "it writes them into the KV cache once, and an engine changes its pages after that",
)


def check_arguments(args: argparse.Namespace) -> None:
    # Not at the top: this module is imported while vLLM loads its plugins, and that one imports
    # much of vLLM.
    from vllm_recover import compat

    is_external = args.data_parallel_external_lb or args.data_parallel_rank is not None
    spans_followers = is_external and 1 < args.data_parallel_size < args.nnodes
    offloads = args.kv_offloading_size is not None
    refuse(
        (args.grpc, "--grpc", PYTHON_SERVER),
        (envs.VLLM_USE_RUST_FRONTEND, "VLLM_USE_RUST_FRONTEND", PYTHON_SERVER),
        (args.worker_cls != "auto", "--worker-cls", "use --worker-extension-cls, which works"),
        (
            args.distributed_executor_backend not in (None, "uni", "mp"),
            "this --distributed-executor-backend",
            OWN_PROCESSES,
        ),
        (args.data_parallel_backend != "mp", "this --data-parallel-backend", OWN_PROCESSES),
        (
            args.enable_lora and spans_followers,
            "--enable-lora, with the external balancer and ranks that span nodes",
            "a node can compare its adapters only with the leader's",
        ),
        (
            args.data_parallel_multi_port_external_lb,
            "--data-parallel-multi-port-external-lb",
            "a host has one port",
        ),
        (args.enable_fault_tolerance, "--enable-fault-tolerance", "both would handle a failure"),
        (
            args.enable_extensible_kv_cache is False,
            "--no-enable-extensible-kv-cache",
            "parking needs that cache",
        ),
        (args.enable_sleep_mode, "--enable-sleep-mode", OWN_MEMORY),
        (args.enable_cumem_allocator, "--enable-cumem-allocator", OWN_MEMORY),
        (args.checkpoint_prepare_on_startup, "--checkpoint-prepare-on-startup", OWN_MEMORY),
        (args.load_format == "ipc_cache", "--load-format ipc_cache", "GMS holds the weights"),
        (args.enable_eplb, "--enable-eplb", WRITES_WEIGHTS),
        (args.enable_elastic_ep, "--enable-elastic-ep", WRITES_WEIGHTS),
        (args.weight_transfer_config, "--weight-transfer-config", WRITES_WEIGHTS),
        (args.cpu_offload_gb, "--cpu-offload-gb", OFFLOADS),
        (args.offload_group_size, "--offload-group-size", OFFLOADS),
        *kinds.refusal_rows(args.kv_transfer_config),
        (offloads and envs.VLLM_USE_SIMPLE_KV_OFFLOAD, "VLLM_USE_SIMPLE_KV_OFFLOAD", NOT_BUILT),
        *_event_rows(args.kv_events_config),
        (args.ec_transfer_config, "--ec-transfer-config", CONNECTS),
        (args.ec_events_config, "--ec-events-config", CONNECTS),
        (compat.shares_model_with_peers(args), "--model-share-config", CONNECTS),
    )


def _event_rows(events: KVEventsConfig | None) -> list[Row]:
    if not (events and events.enable_kv_cache_events):
        return []
    return event_rows(events.publisher, [events.endpoint, events.replay_endpoint])


def check_model(model_config: ModelConfig) -> None:
    text = model_config.hf_text_config
    refuse(
        (
            model_config.is_encoder_decoder and text.model_type != speech.MODEL_TYPE,
            f"the model {name_in(model_config.model)}",
            NO_CANARY,
        ),
        (getattr(text, "param_sink_number", 0), *_STATIC_SINKS),
    )


def check_kv_cache(groups: Iterable[KVCacheGroup]) -> None:
    """For a model whose configuration does not show its sinks to `check_model`."""
    from vllm.v1.core.single_type_kv_cache_manager import SinkFullAttentionManager

    refuse(
        (
            any(issubclass(group.manager_cls, SinkFullAttentionManager) for group in groups),
            *_STATIC_SINKS,
        ),
    )
