"""Makes the keys of a request's KV blocks fit to outlive the engine.

With prefix caching off vLLM has no keys. So it is turned on inside, and each choice of each request
gets a secret salt, which only its own journal carries to the next engine.
"""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm import envs

from llm_recover.contract.pins import name_in
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.resume.journal import current_journal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.output_processor import RequestState

_shares_nothing = False


def configure(create: Callable[[EngineArgs], VllmConfig], engine_args: EngineArgs) -> VllmConfig:
    """vLLM turns prefix caching off again for a model whose blocks cannot be used twice."""
    global _shares_nothing
    is_kept = lifeline.join(Role.SERVER).assignment.keep_kv
    if engine_args.enable_prefix_caching is not False or not is_kept:
        return create(engine_args)
    with_caching = copy.deepcopy(engine_args)
    with_caching.enable_prefix_caching = True
    as_typed = create(engine_args)
    if _caching_changes_answers(as_typed):
        return as_typed
    config = create(with_caching)
    _shares_nothing = config.cache_config.enable_prefix_caching
    return config


def _caching_changes_answers(config: VllmConfig) -> bool:
    """With it, a recurrent model gets other blocks, chunks and kernels, and events name salts.

    A connector's store would find nothing under a salt.
    """
    if config.kv_transfer_config:
        return True
    if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
        return True
    model = config.model_config
    is_recurrent = model.is_hybrid or model.is_attention_free
    return bool(is_recurrent or not model.is_prefix_caching_supported or envs.VLLM_BATCH_INVARIANT)


def add_salt(request: EngineCoreRequest, state: RequestState, has_output: bool) -> None:
    if _shares_nothing:
        request.cache_salt = _salt_of_choice(state)
        if request.sampling_params and not has_output:
            request.sampling_params = copy.copy(request.sampling_params)  # the choices share theirs
            request.sampling_params.skip_reading_prefix_cache = True
    adapter = request.lora_request
    if adapter and name_in(adapter.lora_path) == adapter.lora_path:
        # A key has the adapter's path, and only a pinned copy's path stands for its weights.
        engine = lifeline.join(Role.SERVER).assignment.engine
        request.cache_salt = f"{engine} {request.cache_salt or ''}"


def _salt_of_choice(state: RequestState) -> str:
    salt = secrets.token_hex(16)
    journal = current_journal.get()
    subject = f"the salt of choice {state.request_index} of {state.external_req_id}"
    return journal.settle(subject, salt) if journal else salt


def observe_prefill(
    original: Callable[[RequestState, EngineCoreOutput], None],
    state: RequestState,
    output: EngineCoreOutput,
) -> None:
    if _shares_nothing and output.prefill_stats:
        output.prefill_stats.num_cache_creation_tokens = 0
    original(state, output)
