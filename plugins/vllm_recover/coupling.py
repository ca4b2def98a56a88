"""What the plugin uses of vLLM, beyond what `llm_recover.coupling` finds in the plugin's source.

All that is not patched goes through official extension points: `--middleware`, `worker_cls` and
`register_model_loader`. This module imports no part of vLLM.
"""

from llm_recover.coupling import Coupling, Patch


def _members(owner: str, *names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names]


_ENGINE_ARGS = "vllm.engine.arg_utils.EngineArgs"
_CORE = "vllm.v1.engine.core.EngineCoreProc"
_SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
_BLOCK_POOL = "vllm.v1.core.block_pool.BlockPool"
_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_SERVED_MODELS = "vllm.entrypoints.openai.models.serving.OpenAIServingModels"
_RESPONSES = "vllm.entrypoints.openai.responses.serving.OpenAIServingResponses"
_CPU_EXPERTS = "vllm.model_executor.layers.fused_moe.experts.cpu_moe.CPUUnquantizedExperts"
_VERIFICATION = "vllm.v1.worker.gpu.spec_decode.adaptive_verification.AdaptiveVerificationManager"

# `patching.apply` applies each of these groups. A replacement takes the original first.

IN_LAUNCHER = [
    Patch(
        f"{_ENGINE_ARGS}.add_cli_args",
        "flags.add_flags",
        "Plugins cannot add flags. This is the only part of the parser built after they load.",
    ),
]
IN_SUPERVISED_LAUNCHER = [
    Patch(
        "vllm.v1.engine.coordinator.DPCoordinator.__init__",
        "coordinator.start",
        "Its process must join the supervisor, and loads no plugins.",
    ),
]
IN_LAUNCHER_AND_SERVERS = [
    Patch(
        f"{_ENGINE_ARGS}.create_engine_config",
        "config.create_engine_config",
        "Only a platform may adjust the resolved configuration, and the user's must stay.",
    ),
]
IN_EVERY_PROCESS = [
    Patch(
        "vllm.config.ModelConfig.compile_factors",
        "server.inputs.compile_factors",
        "The model's path is in the key of every cache of compiled code.",
    ),
]
IN_API_SERVER = [
    Patch(
        "vllm.v1.engine.async_llm.AsyncLLM.add_request",
        "server.resume.add_request",
        "Every route's generation passes here, where it can be recorded and replayed.",
    ),
    Patch(
        "vllm.v1.engine.output_processor.OutputProcessor.add_request",
        "server.resume.register_choice",
        "A resumed choice's detokenizer must see the earlier output before any new token.",
    ),
    Patch(
        "vllm.v1.engine.input_processor.InputProcessor.assign_request_id",
        "server.resume.keep_identity",
        "By now a request has its prompt, and has not yet been divided into its choices.",
    ),
    Patch(
        "vllm.v1.engine.output_processor.RequestState.make_request_output",
        "server.unstreamed.make_request_output",
        "Nothing else sees the steps of a request that is not streamed.",
    ),
    Patch(
        "vllm.v1.engine.output_processor.RequestState.observe_prefill",
        "server.cache_keys.observe_prefill",
        "Usage must not tell of a prefix cache that the user has turned off.",
    ),
    Patch(
        "vllm.multimodal.media.connector.MediaConnector.load_from_url_async",
        "server.prompts.load_from_url",
        "A connector of ours would displace the user's.",
    ),
]
IN_CORE = [
    Patch(
        f"{_CORE}.run_busy_loop",
        "core.run_busy_loop",
        "The engine core's class cannot be chosen, and nothing announces its failure in time.",
    ),
    Patch(
        "vllm.v1.engine.core.DPEngineCoreProc.run_busy_loop",
        "core.run_busy_loop",
        "The core of data-parallel experts has a loop of its own.",
    ),
    Patch(
        "vllm.distributed.kv_events.EventPublisherFactory.create",
        "kv.events.create_publisher",
        "A publisher under another name would hide the ports from routers that ask for them.",
    ),
    Patch(
        f"{_SCHEDULER}.__init__",
        "connectors.dormant.create_scheduler",
        "It would make its KV connector, and a shadow must not have one.",
    ),
    Patch(
        f"{_CORE}.preprocess_add_request",
        "core.seed_request",
        "No request can bring output with it.",
    ),
    Patch(
        f"{_SCHEDULER}._handle_blocked_waiting_request",
        "core.seed_grammar",
        "A grammar must see the earlier output, and our own scheduler would displace the user's.",
    ),
]
IN_WORKERS_ON_SEVERAL_HOSTS = [
    Patch(
        "vllm.lora.worker_manager.get_adapter_absolute_path",
        "rank.worker.find_adapter",
        "A request names its adapter by a copy that only its API server's host has.",
    ),
]

# The code named here applies these itself: to one object, or for a part of the start.
APPLIED_LOCALLY = [
    *(
        Patch(target, "server.lora.VllmLoraHost.watch", "Nothing announces a change of adapters.")
        for target in (
            *_members(_SERVED_MODELS, "load_lora_adapter", "unload_lora_adapter", "resolve_lora"),
            "vllm.lora.resolver.LoRAResolver.resolve_lora",
        )
    ),
    *(
        Patch(target, "server.prompts.load_from_url", "Only these see the bytes that were fetched.")
        for target in _members("vllm.multimodal.media.base.MediaIO", "load_bytes", "load_file")
    ),
    *(
        Patch(target, "server.responses.share", "Its store of responses cannot be chosen.")
        for target in _members(
            _RESPONSES, "create_responses", "retrieve_responses", "cancel_responses"
        )
    ),
    Patch(
        "vllm.model_executor.model_loader.base_loader.BaseModelLoader.create_model",
        "rank.loader._Source.load",
        "What loading changes in a model is found by comparing it with the model as built.",
    ),
    Patch(
        "vllm.v1.core.kv_cache_manager.KVCacheManager.allocate_slots",
        "rank.warm_up_blocks.WarmUpLimit",
        "The scheduler would let a request wait for blocks that nobody is going to free.",
    ),
    *(
        Patch(target, "kv.recorder.Recorder", "KV events come too late, and name no block.")
        for target in (
            *_members("vllm.v1.core.block_pool.BlockHashToBlockMap", "insert", "pop", "clear"),
            *_members(_BLOCK_POOL, "touch", "free_blocks"),
            *_members(_SCHEDULER, "schedule", "update_from_output"),
        )
    ),
    Patch(
        "vllm.distributed.kv_transfer.kv_connector.factory.KVConnectorFactory.create_connector",
        "connectors.dormant.in_worker",
        "A connector under another name would change the cache's layout and the graphs.",
    ),
    Patch(
        "vllm.v1.worker.extensible_kv_cache.ExtensibleKVCache.commit",
        "rank.cuda_worker.CudaWorker.create_connector",
        "vLLM makes a connector only together with pages of its own.",
    ),
    *(
        Patch(target, "kv.exposure.Exposure", "Nothing tells which blocks are on offer.")
        for target in _members(_SCHEDULER, "_connector_finished", "_free_blocks")
    ),
    Patch(
        "vllm.v1.worker.cpu.standalone_model_runner.get_kv_connector",
        "cpu.worker.CpuWorker.initialize_from_config",
        "The CPU runner does not keep the layers' caches by name, which a connector needs.",
    ),
    Patch(
        f"{_CORE}._notify_idle_state_callbacks",
        "core._keep_kv",
        "vLLM's callbacks for an idle engine run only once.",
    ),
    Patch(
        f"{_CORE}.execute_dummy_batch",
        "core._keep_kv",
        "A rank of data-parallel experts never goes idle while another works.",
    ),
    Patch(
        "vllm.v1.engine.coordinator.DPCoordinatorProc.run_coordinator",
        "coordinator.start",
        "A spawned process finds its function by name, and so would find vLLM's own.",
    ),
    *(
        Patch(
            f"vllm.v1.worker.gpu.warmup.{name}",
            "rank.same_start.full_size_warm_up",
            "vLLM shrinks its warm-up to the blocks that have pages, and a shadow has few.",
        )
        for name in ("num_committable_kv_blocks", "ensure_kv_cache_blocks")
    ),
    Patch(
        f"{_VERIFICATION}.set_cost_curves",
        "rank.same_start.inherit_step_costs",
        "A shadow would time its steps on a GPU that it shares with a busy primary.",
    ),
    Patch(
        "vllm.v1.worker.utils._allocate_kv_cache_buffer",
        "cpu.worker.CpuWorker.initialize_from_config",
        "The CPU runner has no way to pass an allocator in.",
    ),
    *(
        Patch(target, "cpu.experts.install", "The CUDA wheel lacks the kernels that these call.")
        for target in _members(_CPU_EXPERTS, "process_weights_after_loading", "apply")
    ),
]

COUPLING = Coupling(
    engine="vllm",
    plugin="vllm_recover",
    releases=("0.35", "0.36"),
    patches=[
        *IN_LAUNCHER,
        *IN_SUPERVISED_LAUNCHER,
        *IN_LAUNCHER_AND_SERVERS,
        *IN_EVERY_PROCESS,
        *IN_API_SERVER,
        *IN_CORE,
        *IN_WORKERS_ON_SEVERAL_HOSTS,
        *APPLIED_LOCALLY,
    ],
    assigned=[
        *_members(_RESPONSES, "msg_store", "response_store"),
        f"{_WORKER}.init_free_memory",
        "vllm.utils.extensible_tensor.ExtensibleTensor._committed",
        *_members(_SCHEDULER, "connector", "requires_kv_delivery"),
        *_members("vllm.config.KVTransferConfig", "engine_id", "kv_load_failure_policy"),
        "vllm.entrypoints.openai.responses.protocol.ResponsesRequest.request_id",
        "vllm.entrypoints.openai.responses.protocol.ResponsesResponse.created_at",
        "vllm.config.CacheConfig.kv_cache_memory_bytes",
        "vllm.config.CompilationConfig.mode",
        "vllm.config.KernelConfig.enable_jit_warmup",
        "vllm.config.LoadConfig.load_format",
        *_members("vllm.config.ModelConfig", "enforce_eager", "max_model_len", "model", "revision"),
        "vllm.config.ParallelConfig.worker_cls",
        "vllm.envs.VLLM_RELOAD_MODE",
        "vllm.lora.request.LoRARequest.lora_path",
        "vllm.multimodal.inputs.MultiModalFeatureSpec.mm_position",
        "vllm.outputs.WeightVersionSpan.start",
        "vllm.platforms.interface.Platform.simple_compile_backend",
        "vllm.utils.mem_utils.MemorySnapshot.free_memory",
        *_members(
            "vllm.v1.core.kv_cache_utils.KVCacheBlock", "block_hash", "block_hash_num_tokens"
        ),
        "vllm.v1.core.kv_cache_utils.NONE_HASH",
        "vllm.v1.metrics.stats.PrefillStats.num_cache_creation_tokens",
        *_members(
            "vllm.sampling_params.SamplingParams", "prompt_logprobs", "skip_reading_prefix_cache"
        ),
        "vllm.v1.engine.detokenizer.BaseIncrementalDetokenizer._last_output_text_offset",
        "vllm.v1.engine.logprobs.LogprobsProcessor.cumulative_logprob",
        "vllm.v1.worker.gpu.block_table.BlockTables.redirect_writes_to_null_block",
    ],
    # A missing one raises by itself, but these would do so only in a shadow or in a failover.
    used=[
        *_members(_SCHEDULER, "get_num_unfinished_requests", "kv_cache_manager", "requests"),
        *_members(_RESPONSES, "background_tasks", "tool_server"),
        *_members(
            "vllm.entrypoints.openai.responses.protocol.ResponsesRequest",
            *("previous_response_id", "store", "stream", "tools"),
        ),
        "vllm.config.aux_output.AuxOutputConfig.enable_return_routed_experts",
        "vllm.config.CompilationConfig.static_forward_context",
        "vllm.config.CompilationConfig.static_all_moe_layers",
        "vllm.renderers.base.BaseRenderer.clear_mm_cache_async",
        *_members(
            "vllm.v1.engine.core_client.DPLBAsyncMPClient",
            *("_call_utility_async", "call_utility_all_async", "get_core_engine_for_request"),
        ),
        "vllm.v1.engine.detokenizer.IncrementalDetokenizer.update",
        "vllm.v1.structured_output.StructuredOutputManager.accept_tokens",
        "vllm.v1.worker.gpu.model_runner.GPUModelRunner.profile_run",
    ],
    mirrored=[
        "vllm.model_executor.model_loader.utils.build_model_from_processed_weights",
        f"{_BLOCK_POOL}._insert_block_hash",
        "vllm.v1.core.kv_cache_utils.make_block_hash_with_group_id",
        "vllm.v1.worker.extensible_kv_cache.ExtensibleKVCache._segments",
    ],
    only_in={
        "0.35": ["vllm.renderers.online_renderer.OnlineRenderer.chat_template"],
        "0.36": [
            "vllm.renderers.base.BaseRenderer.chat_template_config",
            f"{_SCHEDULER}.kv_checksum",
        ],
    },
    dynamic=[
        "vllm.entrypoints.serve.lora.protocol.LoadLoRAAdapterRequest.model_copy",
        "vllm.model_executor.layers.fused_moe.activation.MoEActivation.value",
        "vllm.v1.worker.worker_base.CompilationTimes._replace",
    ],
    flag_sources=["vllm.engine.arg_utils", "vllm.entrypoints.common.cli_args"],
    flag_fields=["vllm.entrypoints.common.cli_args.FrontendArgs"],
)
