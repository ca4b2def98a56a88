"""What the plugin uses of SGLang, besides what `llm_recover.coupling` finds in our source.

`hooks` places the patches. A flag that we only refuse or pin is not listed: `reviewed/` has all
flags, and reading one that is gone raises an error with its name.
"""

from llm_recover.coupling import Coupling, Patch

_ALLOCATORS = "sglang.srt.mem_cache.allocator"
_ALLOCATOR = f"{_ALLOCATORS}.base.BaseTokenToKVPoolAllocator"
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
_CONTROLLER = "sglang.srt.managers.data_parallel_controller.DataParallelController"
_DETOKENIZER = "sglang.srt.managers.detokenizer_manager.DetokenizerManager"
_FIELDS = "sglang.srt.arg_groups.fields"
_HTTP_SERVER = "sglang.srt.entrypoints.http_server"
_LOADER = "sglang.srt.model_loader.loader"
_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_POOL_SIZING = "sglang.srt.model_executor.pool_configurator"
_PROTOCOL = "sglang.srt.entrypoints.openai.protocol"
_RESPONSES = "sglang.srt.entrypoints.openai.serving_responses.OpenAIServingResponses"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_SCHEDULER_PARTS = "sglang.srt.managers.scheduler_components"
_SERVER_ARGS = "sglang.srt.server_args.ServerArgs"
_TREE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"

_IN_THE_LAUNCHER = [
    Patch(
        f"{_SERVER_ARGS}.add_cli_args",
        "flags.add_flags",
        "A plugin has no other way to add a flag.",
    ),
    Patch(
        f"{_SERVER_ARGS}.from_cli_args",
        "flags.act_on_flags",
        "SGLang would drop our flags here, and the supervisor must take over before any start.",
    ),
    Patch(
        f"{_SERVER_ARGS}.resolve_once",
        "hooks.place_api_server_hooks",
        "The API server's modules may be imported only once the arguments are resolved.",
    ),
]
_IN_THE_API_SERVER = [
    Patch(
        f"{_HTTP_SERVER}._reserve_http_socket",
        "server.frontend.bind_private_socket",
        "SGLang has no flag for a Unix socket.",
    ),
    Patch(
        f"{_HTTP_SERVER}._wait_and_warmup",
        "server.frontend.leave_warm_up_to_agent",
        "Its warm-up calls the public port, where a shadow would reach the primary.",
    ),
    Patch(
        "sglang.srt.entrypoints.server_utils.launch_dummy_health_check_server",
        "follower.serve_health_privately",
        "A further node has a small server of its own, which would take the gateway's port.",
    ),
    Patch(
        "sglang.srt.server_args.PortArgs.init_new",
        "leftovers.report",
        "A killed engine leaves its socket files behind, and a file in /dev/shm.",
    ),
    Patch(
        f"{_MANAGER}._dispatch_to_scheduler",
        "server.resume.dispatch",
        "Every route's requests pass here, where a resumed one gets its earlier output.",
    ),
    Patch(
        f"{_MANAGER}._stream_one_response",
        "server.resume.stream_outputs",
        "Every route's outputs pass here, where they are recorded and replayed.",
    ),
    Patch(
        f"{_MANAGER}.abort_request",
        "server.resume.abort_request",
        "A client knows a resumed request by the id that its first engine gave it.",
    ),
    Patch(
        f"{_MANAGER}._handle_batch_output",
        "server.unstreamed.handle_batch_output",
        "Nothing else sees the steps of a request that is not streamed.",
    ),
    Patch(
        f"{_MANAGER}._prepare_mm_features_for_dispatch",
        "server.prompts.identify_media",
        "A request's media are compared when it resumes, and only the scheduler would hash them.",
    ),
]
_IN_THE_SCHEDULER = [
    Patch(
        f"{_SCHEDULER}.__init__",
        "rank.scheduler.start",
        "The process must join the supervisor before it takes memory or starts to load.",
    ),
    Patch(
        f"{_SCHEDULER}.run_event_loop",
        "rank.scheduler.run_event_loop",
        "After an exception SGLang waits up to a minute before it exits.",
    ),
    Patch(
        f"{_SCHEDULER}.run_batch",
        "rank.scheduler.run_batch",
        "Its own watchdog takes any long step for a hang, and then exits slowly. "
        "A step may also overwrite a recurrent state that the KV table names.",
    ),
    Patch(
        f"{_SCHEDULER}.handle_rpc_request",
        "rank.scheduler.handle_rpc_request",
        "Its own parking (/checkpoint/*) needs torch-memory-saver and an admin key, opens routes "
        "that we would have to hide, and leaves a paused scheduler spinning.",
    ),
    Patch(
        f"{_SCHEDULER}._pp_finish_flush",
        "rank.calls.finish_turn",
        "A pipeline's stage may wait for the others only once it has passed a call on to them.",
    ),
    Patch(
        "sglang.srt.disaggregation.kv_events.EventPublisherFactory.create",
        "rank.events.create_publisher",
        "A publisher under another name would hide the ports from routers that ask for them.",
    ),
    Patch(
        f"{_SCHEDULER}._finish_generate_request",
        "rank.scheduler.admit",
        "No request can bring earlier output with it, and an adapter's id in its key is random.",
    ),
    Patch(
        "sglang.srt.lora.lora_config.LoRAConfig.__init__",
        "rank.scheduler.read_adapter",
        "An adapter is named by a copy that only the first node has.",
    ),
    Patch(
        f"{_SCHEDULER}._add_request_to_queue",
        "rank.seeds.enqueue",
        "A request's grammar must see that earlier output, and is compiled only by now.",
    ),
    Patch(
        f"{_SCHEDULER}._get_new_batch_prefill_raw",
        "rank.readmission.choose_prefills",
        "It would reserve more for a resumed request than the last engine did, and so delay it.",
    ),
    Patch(
        "sglang.srt.distributed.device_communicators.triton_symm_mem_ag"
        ".MultimemAllGatherer.__init__",
        "communicators.create_gatherer",
        "No flag turns it off, and the driver cannot checkpoint its memory.",
    ),
    Patch(
        f"{_LOADER}.get_model_loader",
        "rank.scheduler.get_model_loader",
        "A load format of our own would take the place of the user's.",
    ),
    Patch(
        f"{_LOADER}._initialize_model",
        "rank.loader.initialize_model",
        "What loading changes in a model is found by comparing it with the model as built.",
    ),
    Patch(
        f"{_SCHEDULER}.init_memory_pools",
        "rank.scheduler.init_memory_pools",
        "Before it the target and any draft model are loaded, and after it each has its cache.",
    ),
    Patch(
        "sglang.srt.weight_cache.config._weight_files",
        "rank.loader.skip_weight_files",
        "Describing the layout would look for the weight files, which a shadow does not need.",
    ),
    Patch(
        f"{_CONFIGURATOR}._profile_available_bytes",
        "rank.scheduler.available_bytes",
        "It sizes the KV cache from free memory, which beside a primary means nothing.",
    ),
    Patch(
        f"{_CONFIGURATOR}._handle_max_mamba_cache",
        "rank.scheduler.size_state",
        "It sizes a hybrid model's recurrent state from free memory too.",
    ),
    Patch(
        "sglang.srt.distributed.bootstrap._check_tp_memory_balance",
        "rank.scheduler.check_memory_balance",
        "It would take a primary's use of the GPUs for a fault.",
    ),
    Patch(
        "sglang.srt.utils.torch_memory_saver_adapter._TorchMemorySaverAdapterNoop.region",
        "rank.kv.region",
        "Every pool allocates in this region, which only torch-memory-saver could otherwise serve.",
    ),
    Patch(
        f"{_CONFIGURATOR}.configure",
        "rank.scheduler.configure_kv",
        "The pools' constructors run inside it, and what they write must be recorded.",
    ),
    Patch(
        "sglang.srt.mem_cache.kv_cache_builder.agree_on_stage_request_capacity",
        "rank.scheduler.settle_kv",
        "It is the first call after graph capture, and the last before the cache's size is read.",
    ),
]
_FOR_CONNECTIONS = [
    Patch(
        "sglang.srt.managers.disagg_service.start_disagg_service",
        "server.disaggregation.role.leave_bootstrap_port",
        "A shadow cannot have the port, and its ranks would register with the primary's server.",
    ),
    Patch(
        f"{_SCHEDULER}.init_disaggregation",
        "rank.roles.init_without_role",
        "It would register a KV cache that a shadow does not have.",
    ),
    Patch(
        "sglang.srt.managers.scheduler.dispatch_event_loop",
        "rank.roles.run_loops",
        "In its role's loop a scheduler cannot compute the canary without a peer.",
    ),
    Patch(
        "sglang.srt.mem_cache.kv_cache_builder.build_kv_cache",
        "rank.scheduler.build_tree",
        "It would take the host pool and meet the store, which a shadow must not.",
    ),
    Patch(
        "sglang.srt.mem_cache.registry.create_unified_radix_cache",
        "rank.host_cache.note_context",
        "The tree does not keep what its host pool is built from.",
    ),
]
_FOR_THE_KEPT_CACHE = [
    Patch(
        f"{_ALLOCATORS}.token.TokenToKVPoolAllocator.free",
        "rank.kept_kv.recording.free_slots",
        "A slot's row must be void before the slot is handed out again. KV events name no slots.",
    ),
    Patch(
        f"{_ALLOCATORS}.paged.PagedTokenToKVPoolAllocator._release_page_ids",
        "rank.kept_kv.recording.free_pages",
        "The same for pages of several tokens.",
    ),
    Patch(
        f"{_ALLOCATORS}.mamba.MambaSlotAllocator.free",
        "rank.kept_kv.recording.free_states",
        "The same for recurrent states.",
    ),
    Patch(
        f"{_TREE}.checkpoint_into_tree",
        "rank.kept_kv.recording.checkpoint",
        "Here a request's slots enter the tree, which swaps the duplicates for its own.",
    ),
    Patch(
        f"{_SCHEDULER}.process_batch_result",
        "rank.kept_kv.recording.process_batch_result",
        "A running request's output enters the tree only at its end.",
    ),
    Patch(
        f"{_SCHEDULER}.on_idle",
        "rank.kept_kv.recording.on_idle",
        "No later step would seal what the last ones wrote.",
    ),
    Patch(
        f"{_SCHEDULER}.flush_cache",
        "rank.kept_kv.recording.flush_cache",
        "It frees every slot without the allocators' `free`.",
    ),
    Patch(
        "sglang.srt.managers.schedule_batch.ScheduleBatch._evict_swa",
        "rank.kept_kv.recording.retire_window",
        "A request would give up the window that its last sealed token needs.",
    ),
]
_IN_THE_RELAYS = [
    Patch(
        f"{_DETOKENIZER}.event_loop",
        "relays.detokenize",
        "The process must join the supervisor, and no ping passes through it to show a hang.",
    ),
    Patch(
        f"{_DETOKENIZER}.multi_http_worker_event_loop",
        "relays.detokenize_for_several",
        "The same with several tokenizer workers.",
    ),
    Patch(
        f"{_CONTROLLER}.__init__",
        "relays.start_controller",
        "The process must join the supervisor, and makes socket files for each scheduler.",
    ),
    Patch(
        f"{_CONTROLLER}.event_loop",
        "relays.control",
        "After an exception SGLang only signals the API server, which then exits slowly.",
    ),
]


def _members(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


_ASSIGNED = [
    *_members(_CONTROLLER, "_request_dispatcher"),
    *_members(_DETOKENIZER, "_request_dispatcher"),
    *_members(f"{_LOADER}.BaseModelLoader", "load_model preloaded_weights_bytes"),
    *_members(_MANAGER, "load_lora_adapter unload_lora_adapter server_status"),
    *_members(f"{_POOL_SIZING}.MemoryPoolConfig", "max_running_requests mem_fraction_static"),
    *_members(
        _RUNNER,
        """memory_pool_config max_total_num_tokens full_max_total_num_tokens
        swa_max_total_num_tokens""",
    ),
    *_members(
        _RESPONSES,
        "create_responses retrieve_responses cancel_responses response_store msg_store call_store",
    ),
    f"{_PROTOCOL}.ResponsesRequest.request_id",
    f"{_PROTOCOL}.ResponsesResponse.created_at",
    *_members(_SCHEDULER, "idle_sleeper max_req_input_len"),
    *_members(_SCHEDULER, "enable_hicache_storage enable_hierarchical_cache enable_lmcache"),
    f"{_SCHEDULER}._event_loop_should_restart",
    f"{_SCHEDULER_PARTS}.prefill_admission.CLIP_MAX_NEW_TOKENS",
    f"{_MANAGER}.bootstrap_server",
    "sglang.srt.disaggregation.decode.DecodePreallocQueue._submit_prefill_recompute",
    f"{_RUNNER}.kv_offload_fenced_on_forward_stream",
    *_members(
        "sglang.srt.managers.cache_controller.HiCacheController",
        "forward_on_fence_stream load_fence_stream write_fence_stream",
    ),
    *_members(f"{_FIELDS}.model.Model", "model_path revision"),
    *_members(f"{_FIELDS}.serving.Serving", "served_model_name tokenizer_path"),
    "sglang.srt.layers.dp_attention.memcpy_func",
    "sglang.srt.layers.moe.fused_moe_native.moe_forward_native",
    "sglang.srt.managers.io_struct.LoadLoRAAdapterReqInput.lora_path",
    "sglang.srt.managers.io_struct.TokenizedEmbeddingReqInput.routed_dp_rank",
    *_members(
        "sglang.srt.managers.io_struct.TokenizedGenerateReqInput",
        "bootstrap_host bootstrap_room input_ids routed_dp_rank routing_key",
    ),
    *_members("sglang.srt.managers.req.Req", "logprob_start_len routing_key"),
    *_members(
        "sglang.srt.managers.req.ReqLogprob",
        """input_token_logprobs_val input_token_logprobs_idx input_top_logprobs_val
        input_top_logprobs_idx input_token_ids_logprobs_val input_token_ids_logprobs_idx
        output_token_logprobs_val output_token_logprobs_idx output_top_logprobs_val
        output_top_logprobs_idx output_token_ids_logprobs_val output_token_ids_logprobs_idx""",
    ),
    *_members(
        "sglang.srt.sampling.sampling_params.SamplingParams", "max_new_tokens stream_interval"
    ),
]
_USED_IN_THE_API_SERVER = [
    *_members(_RESPONSES, "background_tasks enable_response_store tool_server"),
    *_members(f"{_PROTOCOL}.ResponsesRequest", "previous_response_id store stream tools"),
    *_members(f"{_HTTP_SERVER}._GlobalState", "template_manager tokenizer_manager"),
    *_members(f"{_FIELDS}.serving.Serving", "admin_api_key api_key served_model_name"),
    *_members("sglang.srt.configs.model_config.ModelConfig", "dtype hf_config vocab_size"),
    *_members("sglang.srt.lora.lora_registry.LoRARef", "lora_id lora_name lora_path pinned"),
    *_members("sglang.srt.managers.io_struct.OpenSessionReqInput", "session_id timeout"),
    "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat.default_sampling_params",
    "sglang.srt.lora.lora_registry.LoRARegistry.get_all_adapters",
    "sglang.srt.managers.io_struct.BatchTokenizedGenerateReqInput.batch",
    "sglang.srt.managers.io_struct.BatchTokenizedEmbeddingReqInput.batch",
    "sglang.srt.managers.io_struct.TokenizedEmbeddingReqInput.rid",
    *_members(
        "sglang.srt.managers.io_struct.RequestOutputStats", "cached_tokens cached_tokens_details"
    ),
    "sglang.srt.managers.io_struct.CloseSessionReqInput.session_id",
    "sglang.srt.managers.io_struct.SessionParams.id",
    "sglang.srt.managers.io_struct.TokenizedGenerateReqInput.stream",
    "sglang.srt.managers.req_types.MultimodalDataItem.identity",
    "sglang.srt.managers.req_types.MultimodalProcessorOutput.mm_items",
    "sglang.srt.multimodal.processors.base_processor.BaseMultimodalProcessor.hash_executor",
    "sglang.srt.multimodal.processors.hash_executor.MultimodalHashExecutor.set_pad_values",
    "sglang.srt.parser.template_manager.TemplateManager.chat_template_name",
    *_members("sglang.srt.sampling.sampling_params.SamplingParams", "beam_width stop_regex_strs"),
    "sglang.srt.server_args.PortArgs.instance_id",
]
_USED_IN_THE_SCHEDULER = [
    f"{_SCHEDULER_PARTS}.batch_result_processor.SchedulerBatchResultProcessor"
    "._maybe_update_reasoning_tokens",
    f"{_SCHEDULER_PARTS}.ipc_channels.SchedulerIpcChannels.recv_from_tokenizer",
    f"{_SCHEDULER_PARTS}.pause_state.PauseState.paused",
    f"{_ALLOCATOR}.resize",
    *_members(
        _CONFIGURATOR,
        """_derive_pool_sizes _init_pools config_from_budget req_to_token_pool
        token_to_kv_pool_allocator""",
    ),
    *_members(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigResult",
        "memory_pool_config req_to_token_pool token_to_kv_pool_allocator",
    ),
    *_members(
        f"{_POOL_SIZING}.MemoryPoolConfigurator",
        "calculate_pool_sizes finalize_with_max_running_requests",
    ),
    *_members(
        "sglang.srt.mem_cache.memory_pool.ReqToTokenPool", "free_slots reset_aux_cache_allocator"
    ),
    *_members("sglang.srt.managers.req.ReqLogprob", "token_ids_logprob top_logprobs_num"),
    "sglang.srt.constrained.base_grammar_backend.BaseGrammarObject.accept_token",
    "sglang.srt.distributed.parallel_state.GroupCoordinator.cpu_group",
    "sglang.srt.runtime_context._ConfigBag.override",
    "sglang.srt.disaggregation.common.conn.CommonKVManager._handle_node_failure",
    # The fields behind `get_device()`, `get_exec()` and so on.
    *_members(f"{_FIELDS}.device.Device", "device gpu_id"),
    *_members(f"{_FIELDS}.exec_.ExecGraph", "enable_torch_compile"),
    *_members(f"{_FIELDS}.exec_.ExecKernel", "attention_backend"),
    *_members(f"{_FIELDS}.lora.Lora", "enable_lora"),
    *_members(f"{_FIELDS}.model.Model", "kv_cache_dtype model_loader_extra_config"),
    *_members(
        f"{_FIELDS}.parallel.Parallel",
        """attn_cp_group attn_dp_enabled attn_dp_rank attn_tp_group dcp_size dp_rank dp_size
        moe_ep_size num_dp_ranks pp_group pp_rank pp_size tp_rank tp_size
        world_group""",
    ),
    *_members(f"{_FIELDS}.schedule.Schedule", "max_mamba_cache_size page_size"),
    *_members(
        f"{_FIELDS}.spec.Spec",
        """speculative_draft_load_format speculative_draft_model_path
        speculative_draft_model_revision""",
    ),
]

COUPLING = Coupling(
    engine="sglang",
    plugin="sglang_recover",
    releases=("1.0",),
    patches=[
        *_IN_THE_LAUNCHER,
        *_IN_THE_API_SERVER,
        *_IN_THE_SCHEDULER,
        *_FOR_CONNECTIONS,
        *_FOR_THE_KEPT_CACHE,
        *_IN_THE_RELAYS,
    ],
    assigned=_ASSIGNED,
    used=[*_USED_IN_THE_API_SERVER, *_USED_IN_THE_SCHEDULER],
    mirrored=[
        f"{_LOADER}.DefaultModelLoader.load_model",  # by `SglangSource.rebuild`
        f"{_RUNNER}.post_capture_resize_kv_pool",  # by `Pools.shrink`, as is the next
        "sglang.srt.model_executor.model_runner_components.kv_pool_runtime.compute_post_capture_kv_resize",
    ],
    dynamic=[
        *_members("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE", "w13_weight w2_weight"),
    ],
    flag_sources=["sglang.srt.server_args", "sglang.cli.serve"],
    flag_fields=[_FIELDS, "sglang.srt.configs.unlimited_ocr_v2.UocrDocumentConfig"],
)
