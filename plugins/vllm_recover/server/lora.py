"""vLLM's LoRA adapters, for `llm_recover.engine.server.adapters`."""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest

from llm_recover.engine.server.adapters import LoadedAdapters
from llm_recover.engine.server.inputs import typed_name
from llm_recover.errors import RecoverError
from vllm_recover.hooks import wrap
from vllm_recover.server.inputs import on_hub


class LoraHost:
    def __init__(self, models: Any) -> None:
        self._models = models
        self._load, self._unload = models.load_lora_adapter, models.unload_lora_adapter

    def at_start(self) -> list[tuple[str, str, dict[str, Any]]]:
        return [self._describe(name) for name in self._models.lora_requests]

    def watch(self, adapters: LoadedAdapters) -> None:
        async def load(request: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                path = await adapters.pin(request.lora_path, on_hub())
            except RecoverError as error:
                return create_error_response(str(error))
            request = request.model_copy(update={"lora_path": path})
            if isinstance(answer := await self._load(request, *args, **kwargs), str):
                adapters.loaded(*self._describe(request.lora_name))
            return answer

        async def unload(request: Any) -> Any:
            if isinstance(answer := await self._unload(request), str):
                adapters.unloaded(request.lora_name)
            return answer

        async def find(original: Callable[..., Any], base_model: str, name: str) -> Any:
            """A resolver compares the base model's name with the one in the adapter's files."""
            if found := await original(typed_name(base_model), name):
                found.lora_path = await adapters.pin(found.lora_path, on_hub())
            return found

        async def resolve(original: Callable[..., Any], name: str) -> Any:
            is_new = name not in self._models.lora_requests
            answer = await original(name)
            if is_new and name in self._models.lora_requests:
                adapters.loaded(*self._describe(name))
            return answer

        self._models.load_lora_adapter, self._models.unload_lora_adapter = load, unload
        wrap(self._models, "resolve_lora", resolve)
        for resolver in self._models.lora_resolvers:
            wrap(resolver, "resolve_lora", find)

    async def load(self, name: str, path: str, options: dict[str, Any]) -> None:
        request = LoadLoRAAdapterRequest(
            lora_name=name, lora_path=path, is_3d_lora_weight=options["is_3d"]
        )
        _check(await self._load(request, options["base"]))

    async def unload(self, name: str) -> None:
        _check(await self._unload(UnloadLoRAAdapterRequest(lora_name=name)))

    def _describe(self, name: str) -> tuple[str, str, dict[str, Any]]:
        held = self._models.lora_requests[name]
        return name, held.lora_path, {"is_3d": held.is_3d_lora_weight, "base": held.base_model_name}


def _check(answer: Any) -> None:
    if not isinstance(answer, str):
        raise RecoverError(answer.error.message)
