"""Every hook that the plugin places in SGLang, and what it is for.

All go through SGLang's hook registry. That logs a hook that it cannot apply and carries on, so
each process checks its own afterwards and exits if one is missing. `lora.py` also wraps two
methods of the tokenizer manager, which the routes for adapters call.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from llm_recover.engine.supervision import is_supervised
from llm_recover.errors import RecoverError
from llm_recover.system.console import exit_on_error
from sglang_recover.command import PLUGIN

# Each target under `sglang.srt` is wrapped by a function of ours that takes the original first.
LAUNCHER = {
    "server_args.ServerArgs.add_cli_args": "flags.add_flags",
    "server_args.ServerArgs.from_cli_args": "flags.act_on_flags",
}
# Placed once the arguments are resolved: SGLang imports these modules only then.
API_SERVER = {
    # SGLang has no flag for a Unix socket.
    "entrypoints.http_server._reserve_http_socket": "server.frontend.bind_private_socket",
    # Its warm-up calls the public port, where a shadow would reach the primary.
    "entrypoints.http_server._wait_and_warmup": "server.frontend.leave_warm_up_to_agent",
    # A killed engine leaves its socket files, and one in /dev/shm, behind.
    "server_args.PortArgs.init_new": "server.frontend.report_leftovers",
    # All routes' generations pass these two, where a stream is recorded and replayed.
    "managers.tokenizer_manager.TokenizerManager._dispatch_to_scheduler": "server.resume.dispatch",
    "managers.tokenizer_manager.TokenizerManager._stream_one_response": (
        "server.resume.stream_outputs"
    ),
    # A stream's media are compared when it resumes, and only the scheduler would hash them.
    "managers.tokenizer_manager.TokenizerManager._prepare_mm_features_for_dispatch": (
        "server.prompts.identify_media"
    ),
}
SCHEDULER = {
    "managers.scheduler.Scheduler.__init__": "rank.scheduler.start",
    # After an exception SGLang waits up to a minute before it exits.
    "managers.scheduler.Scheduler.run_event_loop": "rank.scheduler.run_event_loop",
    # Its own watchdog takes any long step for a hang, and then exits slowly.
    "managers.scheduler.Scheduler.run_batch": "rank.scheduler.run_batch",
    # Its own parking (/checkpoint/*) needs torch-memory-saver and an admin key, opens routes
    # that we would have to hide, and leaves a paused scheduler spinning.
    "managers.scheduler.Scheduler.handle_rpc_request": "rank.scheduler.handle_rpc_request",
    # No request can bring output with it.
    "managers.scheduler.Scheduler._finish_generate_request": "seeds.admit",
    "managers.scheduler.Scheduler._add_request_to_queue": "seeds.enqueue",
    "model_loader.loader.get_model_loader": "rank.scheduler.get_model_loader",
    # What loading changes in a model is found by comparing it with this.
    "model_loader.loader._initialize_model": "rank.loader.initialize_model",
    # By now the target and any draft model are loaded, and afterwards each has its cache.
    "managers.scheduler.Scheduler.init_memory_pools": "rank.scheduler.init_memory_pools",
    # Describing the layout would look for the weight files, which a shadow does not need.
    "weight_cache.config._weight_files": "rank.loader.skip_weight_files",
    # It sizes the KV cache from free memory, which beside a primary means nothing.
    "mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes": (
        "rank.scheduler.available_bytes"
    ),
    "mem_cache.kv_cache_configurator.KVCacheConfigurator._handle_max_mamba_cache": (
        "rank.scheduler.size_state"
    ),
    "distributed.bootstrap._check_tp_memory_balance": "rank.scheduler.check_memory_balance",
    # Every pool allocates in this region, which only torch-memory-saver could otherwise serve.
    "utils.torch_memory_saver_adapter._TorchMemorySaverAdapterNoop.region": "rank.kv.region",
    "mem_cache.kv_cache_configurator.KVCacheConfigurator.configure": "rank.scheduler.configure_kv",
    # The first call after graph capture, and the last before the cache's size is read.
    "mem_cache.kv_cache_builder.agree_on_stage_request_capacity": "rank.scheduler.settle_kv",
}
DETOKENIZER = {
    "managers.detokenizer_manager.DetokenizerManager.event_loop": "detokenizer.event_loop",
}


def register() -> None:
    """Called while plugins load. SGLang applies their hooks together, afterwards."""
    if PLUGIN.recognises(sys.orig_argv):
        hooks = LAUNCHER
        if is_supervised():
            hooks = hooks | {"server_args.ServerArgs.resolve_once": "flags.prepare_api_server"}
    elif "sglang.srt.managers.scheduler" in sys.modules:
        hooks = SCHEDULER | DETOKENIZER
    else:
        hooks = DETOKENIZER
    apply_hooks = HookRegistry.apply_hooks

    def apply_ours_too() -> None:
        HookRegistry.apply_hooks = apply_hooks
        with exit_on_error("llm-recover"):
            apply(hooks)

    # Inside an entry point even an import error would be swallowed, so ours come in only here.
    HookRegistry.apply_hooks = apply_ours_too


def apply(hooks: Mapping[str, str]) -> None:
    targets = {f"sglang.srt.{target}": hook for target, hook in hooks.items()}
    taken = [target for target in targets if target in HookRegistry._patched]
    for target, hook in targets.items():
        HookRegistry.register(target, _resolve(hook), HookType.AROUND)
    HookRegistry.apply_hooks()
    if missing := taken + [target for target in targets if target not in HookRegistry._patched]:
        raise RecoverError(f"SGLang did not apply our hooks on {', '.join(missing)}")


def _resolve(hook: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(f"sglang_recover.{hook}")
    return function
