"""The class of each of vLLM's routes. Many exist only with VLLM_SERVER_DEV_MODE=1."""

import pkgutil
from collections.abc import Mapping

import msgspec

from llm_recover.contract.client_state import Call
from llm_recover.contract.http import RouteSet
from llm_recover.engine.refusals import OWN_MEMORY, WRITES_WEIGHTS
from llm_recover.engine.server import routes
from llm_recover.engine.server.routes import RefusedRoute, ReplayedRoute, RouteClass, StatelessRoute

_DESCRIBING = """
    /docs /docs/oauth2-redirect /redoc /openapi.json /static /version /metrics /load /server_info
    /health /health_generate /ping /ready /readyz /v1/models /tokenizer_info /kv_event_sources
    /is_paused /is_sleeping /is_scaling_elastic_ep /get_world_size /weight_info /checkpoint/status
    /v1/fault_tolerance/status /inference/v1/render_fingerprint
"""
_ANSWERING = """
    /v1/completions /v1/completions/render /v1/completions/derender /v1/chat/completions
    /v1/chat/completions/batch /v1/chat/completions/render /v1/chat/completions/derender
    /v1/messages /v1/messages/count_tokens /v1/messages/render /v1/responses /v1/responses/render
    /v1/responses/{response_id} /v1/responses/{response_id}/cancel /v1/audio/transcriptions
    /v1/audio/translations /v1/realtime /v1/decisions /v1/systemone /v1/embeddings /v1/rerank
    /v1/score /v2/embed /v2/rerank /cohere/v2/chat /inference/v1/generate /invocations /classify
    /pooling /rerank /score /generative_scoring /tokenize /detokenize
"""
# These leave nothing to replay. A profile ends with its engine, and the next says that none runs.
_ACTING = """
    /abort_requests /inference/v1/abort_requests /reset_prefix_cache /reset_mm_cache
    /reset_encoder_cache /start_profile /stop_profile
"""
_MEMORY = "/sleep /wake_up /release_kv_cache_memory /checkpoint/prepare /checkpoint/restore"
_WEIGHTS = """
    /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
    /start_draft_weight_update /update_weights /finish_weight_update /weight_checker
    /scale_elastic_ep
"""
_ADAPTERS = "/v1/load_lora_adapter /v1/unload_lora_adapter /adapters /adapters/{adapter_name}"

STEERING = RouteSet(
    [
        "/abort_requests",
        "/inference/v1/abort_requests",
        "/v1/responses/{response_id}/cancel",
        "/pause",
        "/v1/unload_lora_adapter",
        "/adapters/{adapter_name}",
    ]
)


def classes(worker_extension: str = "") -> Mapping[str, RouteClass]:
    def calls_users_code(call: Call) -> bool:
        """A failover loses what such a method has set, which only its author can judge."""
        try:
            method = msgspec.json.decode(call.body, type=_WorkerCall).method
        except msgspec.DecodeError:
            return False
        return bool(worker_extension) and method in dir(pkgutil.resolve_name(worker_extension))

    return {
        **dict.fromkeys((_DESCRIBING + _ANSWERING + _ACTING).split(), StatelessRoute()),
        **dict.fromkeys(_ADAPTERS.split(), ReplayedRoute()),
        "/pause": routes.latest("the pause", while_parked=False),
        "/resume": routes.ends("the pause"),
        "/update_weight_version": routes.latest("the weight version"),
        **dict.fromkeys(_MEMORY.split(), RefusedRoute(OWN_MEMORY)),
        **dict.fromkeys(_WEIGHTS.split(), RefusedRoute(WRITES_WEIGHTS)),
        "/v1/fault_tolerance/apply": RefusedRoute("both would handle a failure"),
        "/collective_rpc": RefusedRoute(
            "a failover would undo what a worker's own method does; those of "
            "--worker-extension-cls work",
            unless=calls_users_code,
        ),
    }


class _WorkerCall(msgspec.Struct):
    method: str
