"""Places our hooks in SGLang's processes. `coupling` names what each one wraps, and why.

A hook takes the original function first, and then that function's arguments. All go through
SGLang's hook registry. That logs a hook that it cannot apply and carries on, so each process checks
its own afterwards and exits if one is missing.

Each list imports its modules only when it is asked for: they import the parts of SGLang that only
their process needs.
"""

import sys
from collections.abc import Callable, Iterable

from setproctitle import getproctitle
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from llm_recover.engine.supervision import is_supervised
from llm_recover.errors import RecoverError
from llm_recover.system.console import exit_on_error
from sglang_recover import communicators
from sglang_recover.command import PLUGIN
from sglang_recover.coupling import COUPLING

Hook = Callable[..., object]

# What each hook wraps, by the hook's full name.
TARGETS = {f"{COUPLING.plugin}.{patch.replacement}": patch.target for patch in COUPLING.patches}

_api_server_has_hooks = False


def for_launcher() -> list[Hook]:
    from sglang_recover import flags

    hooks: list[Hook] = [flags.add_flags, flags.act_on_flags]
    if is_supervised():
        hooks.append(place_api_server_hooks)
    return hooks


def for_api_server() -> list[Hook]:
    from sglang_recover import follower, leftovers
    from sglang_recover.server import frontend, prompts, resume, unstreamed
    from sglang_recover.server.disaggregation import role

    return [
        frontend.bind_private_socket,
        frontend.leave_warm_up_to_agent,
        follower.serve_health_privately,
        leftovers.report,
        resume.dispatch,
        resume.stream_outputs,
        resume.abort_request,
        unstreamed.handle_batch_output,
        prompts.identify_media,
        role.leave_bootstrap_port,
    ]


def for_scheduler() -> list[Hook]:
    from sglang_recover.rank import (
        calls,
        events,
        host_cache,
        kv,
        loader,
        readmission,
        roles,
        scheduler,
        seeds,
    )
    from sglang_recover.rank.kept_kv import recording

    return [
        scheduler.start,
        scheduler.check_memory_balance,
        scheduler.get_model_loader,
        loader.skip_weight_files,
        loader.initialize_model,
        scheduler.init_memory_pools,
        scheduler.configure_kv,
        scheduler.available_bytes,
        scheduler.size_state,
        kv.region,
        scheduler.settle_kv,
        scheduler.build_tree,
        host_cache.note_context,
        roles.init_without_role,
        roles.run_loops,
        scheduler.run_event_loop,
        scheduler.run_batch,
        scheduler.handle_rpc_request,
        calls.finish_turn,
        events.create_publisher,
        scheduler.admit,
        scheduler.read_adapter,
        seeds.enqueue,
        readmission.choose_prefills,
        communicators.create_gatherer,
        *recording.HOOKS,
    ]


def for_detokenizer() -> list[Hook]:
    from sglang_recover import relays

    return [relays.detokenize, relays.detokenize_for_several]


def for_controller() -> list[Hook]:
    from sglang_recover import relays

    return [relays.start_controller, relays.control]


def register() -> None:
    """Called while plugins load. SGLang applies their hooks together, afterwards."""
    if PLUGIN.recognises(sys.orig_argv):
        lists = [for_launcher]
    elif "sglang_recover.worker_app" in sys.modules:
        lists = []  # that module places them
    elif getproctitle() == "sglang::data_parallel_controller":
        lists = [for_controller]
    elif "sglang.srt.managers.scheduler" in sys.modules:
        lists = [for_scheduler, for_detokenizer]  # a detokenizer may have imported that module too
    else:
        lists = [for_detokenizer]
    apply_hooks = HookRegistry.apply_hooks

    def apply_ours_too() -> None:
        HookRegistry.apply_hooks = apply_hooks
        with exit_on_error("llm-recover"):
            apply(hook for hooks in lists for hook in hooks())

    # SGLang swallows an entry point's exceptions, even import errors, so our work waits until then.
    HookRegistry.apply_hooks = apply_ours_too


def place_api_server_hooks(original: Hook, *args: object, **kwargs: object) -> object:
    """The launcher goes on to become the API server, once it has resolved its arguments."""
    resolved = original(*args, **kwargs)
    place_in_api_server()
    return resolved


def place_in_api_server() -> None:
    global _api_server_has_hooks
    if not _api_server_has_hooks:
        _api_server_has_hooks = True
        with exit_on_error("llm-recover"):
            apply(for_api_server())


def apply(hooks: Iterable[Hook]) -> None:
    by_target = {TARGETS[f"{hook.__module__}.{hook.__name__}"]: hook for hook in hooks}
    # The registry skips a target that it has patched before.
    skipped = [target for target in by_target if target in HookRegistry._patched]
    for target, hook in by_target.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    failed = [target for target in by_target if target not in HookRegistry._patched]
    if skipped or failed:
        raise RecoverError(f"SGLang did not apply our hooks on {', '.join(skipped + failed)}")
