"""What cannot work with recovery, refused by name before it can do harm."""

import argparse
from typing import Any

from vllm import envs

from llm_recover.errors import UsageError

_ONE_SERVER = "the gateway talks to one Python HTTP server for each engine"
_ONE_HOST = "a replica must run on one host, in processes that the supervisor starts"
_OWN_MEMORY = "recovery manages the engine's memory"
_WRITES_WEIGHTS = "it writes to weights, which are shared read-only"
_OFFLOADS = "offloaded weights cannot be shared with a shadow"
_CONNECTS = "a primary and its shadow would claim the same peers, ports or KV pages"


def _refuse(*rows: tuple[object, str, str]) -> None:
    found = [f"{name}: {reason}" for applies, name, reason in rows if applies]
    if found:
        raise UsageError("recovery cannot be combined with " + "; or with ".join(found))


def check_arguments(args: argparse.Namespace) -> None:
    data_parallel = args.data_parallel_size > 1 or args.data_parallel_rank is not None
    _refuse(
        (args.api_server_count not in (None, 1), "--api-server-count", _ONE_SERVER),
        (args.headless, "--headless", _ONE_SERVER),
        (args.grpc, "--grpc", _ONE_SERVER),
        (envs.VLLM_USE_RUST_FRONTEND, "VLLM_USE_RUST_FRONTEND", _ONE_SERVER),
        (args.enable_ssl_refresh, "--enable-ssl-refresh", "the gateway reads certificates once"),
        (args.worker_cls != "auto", "--worker-cls", "use --worker-extension-cls, which works"),
        (args.nnodes > 1, "--nnodes", _ONE_HOST),
        (
            args.distributed_executor_backend not in (None, "uni", "mp"),
            "this --distributed-executor-backend",
            _ONE_HOST,
        ),
        (data_parallel, "--data-parallel-size", "run one protected replica for each rank"),
        (args.pipeline_parallel_size > 1, "--pipeline-parallel-size", "use tensor parallelism"),
        (args.enable_fault_tolerance, "--enable-fault-tolerance", "both would handle a failure"),
        (args.enable_sleep_mode, "--enable-sleep-mode", _OWN_MEMORY),
        (args.enable_cumem_allocator, "--enable-cumem-allocator", _OWN_MEMORY),
        (args.checkpoint_prepare_on_startup, "--checkpoint-prepare-on-startup", _OWN_MEMORY),
        (args.load_format == "ipc_cache", "--load-format ipc_cache", "GMS holds the weights"),
        (args.enable_eplb, "--enable-eplb", _WRITES_WEIGHTS),
        (args.enable_elastic_ep, "--enable-elastic-ep", _WRITES_WEIGHTS),
        (args.weight_transfer_config, "--weight-transfer-config", _WRITES_WEIGHTS),
        (args.cpu_offload_gb, "--cpu-offload-gb", _OFFLOADS),
        (args.offload_group_size, "--offload-group-size", _OFFLOADS),
        (args.kv_transfer_config, "--kv-transfer-config", _CONNECTS),
        (args.kv_offloading_size, "--kv-offloading-size", _CONNECTS),
        (args.kv_events_config, "--kv-events-config", _CONNECTS),
        (args.ec_transfer_config, "--ec-transfer-config", _CONNECTS),
        (args.ec_events_config, "--ec-events-config", _CONNECTS),
        (
            args.enable_lora and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING,
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
            "adapters loaded at run time would be lost in a failover; use --lora-modules",
        ),
    )


def check_model(model_config: Any) -> None:
    _refuse(
        (
            model_config.runner_type != "generate" or model_config.is_encoder_decoder,
            f"the model {model_config.model}",
            "the canary needs a decoder that generates text (--runner generate)",
        ),
    )
