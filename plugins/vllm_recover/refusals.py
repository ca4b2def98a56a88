"""What cannot work with recovery, refused by name before it can do harm."""

import argparse
from typing import Any

from vllm import envs

from llm_recover.engine import launch


def check_arguments(args: argparse.Namespace) -> None:
    from vllm_recover import compat  # it imports much of vLLM, which is still loading its plugins

    data_parallel = args.data_parallel_size > 1 or args.data_parallel_rank is not None
    launch.refuse(
        (args.api_server_count not in (None, 1), "--api-server-count", launch.ONE_SERVER),
        (args.headless, "--headless", launch.ONE_SERVER),
        (args.grpc, "--grpc", launch.ONE_SERVER),
        (envs.VLLM_USE_RUST_FRONTEND, "VLLM_USE_RUST_FRONTEND", launch.ONE_SERVER),
        (args.enable_ssl_refresh, "--enable-ssl-refresh", launch.READS_CERTIFICATES_ONCE),
        (args.worker_cls != "auto", "--worker-cls", "use --worker-extension-cls, which works"),
        (args.nnodes > 1, "--nnodes", launch.ONE_HOST),
        (
            args.distributed_executor_backend not in (None, "uni", "mp"),
            "this --distributed-executor-backend",
            launch.ONE_HOST,
        ),
        (data_parallel, "--data-parallel-size", launch.NO_DATA_PARALLELISM),
        (args.pipeline_parallel_size > 1, "--pipeline-parallel-size", launch.NO_PIPELINE),
        (args.enable_fault_tolerance, "--enable-fault-tolerance", "both would handle a failure"),
        (args.enable_sleep_mode, "--enable-sleep-mode", launch.OWN_MEMORY),
        (args.enable_cumem_allocator, "--enable-cumem-allocator", launch.OWN_MEMORY),
        (args.checkpoint_prepare_on_startup, "--checkpoint-prepare-on-startup", launch.OWN_MEMORY),
        (args.load_format == "ipc_cache", "--load-format ipc_cache", "GMS holds the weights"),
        (args.enable_eplb, "--enable-eplb", launch.WRITES_WEIGHTS),
        (args.enable_elastic_ep, "--enable-elastic-ep", launch.WRITES_WEIGHTS),
        (args.weight_transfer_config, "--weight-transfer-config", launch.WRITES_WEIGHTS),
        (args.cpu_offload_gb, "--cpu-offload-gb", launch.OFFLOADS),
        (args.offload_group_size, "--offload-group-size", launch.OFFLOADS),
        (args.kv_transfer_config, "--kv-transfer-config", launch.CONNECTS),
        (args.kv_offloading_size, "--kv-offloading-size", launch.CONNECTS),
        (args.kv_events_config, "--kv-events-config", launch.CONNECTS),
        (args.ec_transfer_config, "--ec-transfer-config", launch.CONNECTS),
        (args.ec_events_config, "--ec-events-config", launch.CONNECTS),
        (compat.shares_model_with_peers(args), "--model-share-config", launch.CONNECTS),
    )


def check_model(model_config: Any) -> None:
    launch.refuse(
        (
            model_config.runner_type != "generate" or model_config.is_encoder_decoder,
            f"the model {model_config.model}",
            launch.NEEDS_DECODER,
        ),
    )
