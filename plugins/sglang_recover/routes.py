"""The class of each of SGLang's routes."""

import msgspec

from llm_recover.contract.client_state import Call, Setting
from llm_recover.contract.control import SettingChanged
from llm_recover.contract.http import RouteSet
from llm_recover.engine.refusals import CONNECTS, OWN_MEMORY, WRITES_WEIGHTS
from llm_recover.engine.server import routes
from llm_recover.engine.server.routes import RefusedRoute, ReplayedRoute, RouteClass, StatelessRoute

_DESCRIBING = """
    / /docs /docs/oauth2-redirect /redoc /openapi.json /metrics /health /health_generate /ping
    /ready /model_info /get_model_info /server_info /get_server_info /v1/loads /v1/models
    /v1/models/{model:path} /api/tags /api/show /list_external_corpora /checkpoint/status
    /is_scaling_elastic_ep /get_hicache_l3_cache_layout /get_weights_by_name
    /remote_instance_transfer_engine_info /get_remote_instance_transfer_engine_info
"""
_ANSWERING = """
    /generate /encode /classify /tokenize /detokenize /parse_function_call /separate_reasoning
    /v1/completions /v1/chat/completions /v1/embeddings /v1/classify /v1/tokenize /v1/detokenize
    /v1/audio/transcriptions /v1/realtime /v1/score /v1/rerank /v1/decisions /v1/systemone
    /v1/responses /v1/responses/{response_id} /v1/responses/{response_id}/cancel /v1/messages
    /v1/messages/count_tokens /api/chat /api/generate /invocations /vertex_generate /v2/embed
"""
# These leave nothing to replay. A profile, a recording or a transfer ends with its engine, and the
# next engine answers that it has none.
_ACTING = """
    /abort_request /flush_cache /freeze_gc /start_profile /stop_profile
    /start_expert_distribution_record /stop_expert_distribution_record
    /dump_expert_distribution_record /init_weights_send_group_for_remote_instance
    /send_weights_to_remote_instance /hicache/storage-backend/clear
"""
_MEMORY = """
    /release_memory_occupation /resume_memory_occupation /checkpoint/prepare /checkpoint/restore
"""
_WEIGHTS = """
    /update_weights_from_disk /update_weights_from_distributed /update_weights_from_ipc
    /update_weights_from_tensor /init_weights_update_group /destroy_weights_update_group
    /begin_weight_update /end_weight_update /plugin_weight_update /weights_checker /scale_elastic_ep
"""
_CONNECTING = "/hicache/storage-backend /unified-cache/external-linker /pd_role_switch"

STEERING = RouteSet(
    [
        "/abort_request",
        "/v1/responses/{response_id}/cancel",
        "/pause_generation",
        "/unload_lora_adapter",
    ]
)


def session_subject(session_id: str) -> str:
    return f"session {session_id}"


def _logging(call: Call, answer: bytes) -> SettingChanged:
    return routes.remember_fields("the logging", call, routes.json_of(call))


def _internal_state(call: Call, answer: bytes) -> SettingChanged | None:
    if not all(msgspec.json.decode(answer)):  # the scheduler has rejected it
        return None
    return routes.remember_fields("the internal state", call, routes.json_of(call)["server_args"])


def _add_corpus(call: Call, answer: bytes) -> SettingChanged:
    named = {"corpus_id": msgspec.json.decode(answer)["corpus_id"]}  # SGLang may have chosen it
    setting = Setting(
        "an external corpus",
        routes.with_json(call, routes.json_of(call) | named),
        while_parked=True,
        undo=routes.with_json(call, named, "/remove_external_corpus"),
        is_essential=False,  # it only speeds up speculation
    )
    return SettingChanged(f"corpus {named['corpus_id']}", setting)


def _remove_corpus(call: Call, answer: bytes) -> SettingChanged:
    return SettingChanged(f"corpus {routes.json_of(call)['corpus_id']}", None)


def _open_session(call: Call, answer: bytes) -> SettingChanged:
    session_id = msgspec.json.decode(answer)
    named = routes.with_json(call, routes.json_of(call) | {"session_id": session_id})
    return SettingChanged(
        session_subject(session_id), Setting("a session", named, is_essential=False)
    )


CLASSES: dict[str, RouteClass] = {
    **dict.fromkeys((_DESCRIBING + _ANSWERING + _ACTING).split(), StatelessRoute()),
    "/load_lora_adapter": ReplayedRoute(),
    "/unload_lora_adapter": ReplayedRoute(),
    "/configure_logging": ReplayedRoute(_logging),
    "/set_internal_state": ReplayedRoute(_internal_state),
    "/set_trace_level": routes.latest("the trace level"),
    "/update_weight_version": routes.latest("the weight version"),
    "/slow_down": routes.latest("the slowing down"),
    "/pause_generation": routes.latest("the pause", while_parked=False),
    "/continue_generation": routes.ends("the pause"),
    "/add_external_corpus": ReplayedRoute(_add_corpus),
    "/remove_external_corpus": ReplayedRoute(_remove_corpus),
    "/open_session": ReplayedRoute(_open_session),
    "/close_session": ReplayedRoute(),  # `server.sessions` tells the supervisor
    **dict.fromkeys(_MEMORY.split(), RefusedRoute(OWN_MEMORY)),
    **dict.fromkeys(_WEIGHTS.split(), RefusedRoute(WRITES_WEIGHTS)),
    **dict.fromkeys(_CONNECTING.split(), RefusedRoute(CONNECTS)),
    "/dumper/{method}": RefusedRoute(
        "a failover would undo it; set the DUMPER_* variables instead"
    ),
    "/load_lora_adapter_from_tensors": RefusedRoute("a shadow needs files; use /load_lora_adapter"),
}
