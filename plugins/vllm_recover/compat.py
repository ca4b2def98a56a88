"""All that differs between the supported releases of vLLM. No other module asks for a version."""

from importlib import metadata
from typing import Any

from llm_recover.coupling.declaration import release_of

if release_of(metadata.version("vllm")) == "0.35":
    from vllm.model_executor.model_loader.weight_cache import protocol, utils

    def finish_profile_run(worker: Any) -> None:
        """This release's profile is the run alone."""

    def shares_model_with_peers(args: Any) -> bool:
        return False

    def chat_template_of(state: Any) -> Any:
        return state.online_renderer.chat_template

else:
    from vllm.preload import protocol, utils

    def finish_profile_run(worker: Any) -> None:
        worker._reserve_dbo_workspaces()

    def shares_model_with_peers(args: Any) -> bool:
        return args.model_share_config is not None

    def chat_template_of(state: Any) -> Any:
        return state.engine_client.renderer.chat_template_config.chat_template


WeightCacheKey = protocol.WeightCacheKey
export_model_attrs = utils.export_model_attrs
