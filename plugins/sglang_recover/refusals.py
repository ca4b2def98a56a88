"""What cannot work with recovery, refused by name before it can do harm."""

import argparse

from sglang.srt.disaggregation.kv_events import KVEventsConfig
from sglang.srt.environ import envs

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

# Flags that are refused whenever they are given, by reason.
REFUSED_IF_SET = {
    PYTHON_SERVER: ("grpc_mode", "grpc_port", "enable_http2", "encoder_only"),
    OWN_PROCESSES: ("use_ray",),
    NO_CANARY: ("dllm_algorithm",),
    OWN_MEMORY: (
        "enable_memory_saver",
        "checkpoint_prepare_on_startup",
        "enable_unified_memory",
        "cuda_graph_persistence",
    ),
    WRITES_WEIGHTS: (
        "enable_eplb",
        "elastic_ep_backend",
        "checkpoint_engine_wait_weights_before_ready",
    ),
    OFFLOADS: (
        "cpu_offload_gb",
        "enable_paged_experts",
        "kt_weight_path",
        "ple_offload_embedding",
    ),
    CONNECTS: (
        "gated_launch_port",
        "enable_pd_role_switch",
        "enable_hisparse",
        "enable_flexkv",
        "enable_unified_cache_external_linker",
    ),
    "SGLang cannot shrink a sharded cache to make room for a shadow": ("enable_kv_cache_sharding",),
    "later engines need the model's configuration files": ("delete_ckpt_after_loading",),
    "a shadow has too little KV cache for them": ("warmups",),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _disaggregation_rows(args: argparse.Namespace) -> list[Row]:
    if args.disaggregation_mode == "null":
        return []
    is_decoder = args.disaggregation_mode == "decode"
    has_host_pool = (
        args.enable_hierarchical_cache
        or args.disaggregation_decode_enable_offload_kvcache
        or args.disaggregation_decode_retraction_backup == "host_pool"
    )
    others = {
        "--enable-lmcache": args.enable_lmcache,
        "--pp-size": args.pp_size > 1,
        "--tokenizer-worker-num": args.tokenizer_worker_num > 1,
        "a host pool on the decode server": is_decoder and has_host_pool,
        "this transfer backend": args.disaggregation_transfer_backend not in ("mooncake", "nixl"),
    }
    return [
        (applies, f"--disaggregation-mode with {name}", NOT_BUILT)
        for name, applies in others.items()
    ]


def check_arguments(args: argparse.Namespace) -> None:
    given = vars(args)
    rows: list[Row] = []
    for reason, names in REFUSED_IF_SET.items():
        for name in names:
            rows.append((given[name], _flag(name), reason))
    if args.kv_events_config:
        events = KVEventsConfig.from_cli(args.kv_events_config)
        rows += event_rows(events.publisher, [events.endpoint, events.replay_endpoint])
    publishes_load = (args.load_publish_endpoint or "").strip().lower() not in ("", "off")
    refuse(
        *rows,
        (
            (args.detokenizer_worker_num or 1) > 1,
            "--detokenizer-worker-num",
            "the router before them cannot be watched",
        ),
        (
            args.nnodes > 1 and envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.get(),
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
            "a primary and its shadow would meet at the same store",
        ),
        (publishes_load, "--load-publish-endpoint", CONNECTS),
        (
            str(args.speculative_algorithm).upper() == "UNO",
            "--speculative-algorithm UNO",
            "the canary needs log-probabilities, which it does not give",
        ),
        (args.offload_group_size > 0, "--offload-group-size", OFFLOADS),
        *_disaggregation_rows(args),
        (args.weight_cache_mode != "off", "--weight-cache-mode", "GMS holds the weights"),
        (
            args.startup_weight_load_mode == "overlap",
            "--startup-weight-load-mode overlap",
            WRITES_WEIGHTS,
        ),
        (envs.SGLANG_RUST_SERVER.get(), "SGLANG_RUST_SERVER", PYTHON_SERVER),
        (
            envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get(),
            "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING",
            OWN_MEMORY,
        ),
    )
