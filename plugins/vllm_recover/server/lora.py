"""vLLM's LoRA adapters, for `llm_recover.engine.server.adapters`."""

from collections.abc import Awaitable, Callable
from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.lora.request import LoRARequest

from llm_recover.engine.server.adapters import AdapterHost, LoadedAdapters
from llm_recover.engine.server.inputs import typed_name
from llm_recover.errors import RecoverError
from vllm_recover.patching import wrap
from vllm_recover.server.inputs import on_hub
from vllm_recover.server.unloaded_lora import AdaptersByName


class VllmLoraHost(AdapterHost):
    def __init__(self, models: OpenAIServingModels) -> None:
        self._models: OpenAIServingModels = models
        models.lora_requests = AdaptersByName(models)
        # As they are before `watch`: what the supervisor asks for is not reported back to it.
        self._load = models.load_lora_adapter
        self._unload = models.unload_lora_adapter

    def at_start(self) -> list[tuple[str, str, dict[str, Any]]]:
        return [self._describe(name) for name in self._models.lora_requests]

    def watch(self, adapters: LoadedAdapters) -> None:
        async def load(
            original: Callable[..., Awaitable[ErrorResponse | str]],
            request: LoadLoRAAdapterRequest,
            *args: object,
            **kwargs: object,
        ) -> ErrorResponse | str:
            try:
                path = await adapters.pin(request.lora_path, on_hub())
            except RecoverError as error:
                return create_error_response(str(error))
            request = request.model_copy(update={"lora_path": path})
            answer = await original(request, *args, **kwargs)
            if isinstance(answer, str):
                adapters.loaded(*self._describe(request.lora_name))
            return answer

        async def unload(
            original: Callable[..., Awaitable[ErrorResponse | str]],
            request: UnloadLoRAAdapterRequest,
        ) -> ErrorResponse | str:
            answer = await original(request)
            if isinstance(answer, str):
                adapters.unloaded(request.lora_name)
            return answer

        async def find(
            original: Callable[[str, str], Awaitable[LoRARequest | None]],
            base_model: str,
            name: str,
        ) -> LoRARequest | None:
            """A resolver compares the base model's name with the one in the adapter's files."""
            if found := await original(typed_name(base_model), name):
                found.lora_path = await adapters.pin(found.lora_path, on_hub())
            return found

        async def resolve(
            original: Callable[[str], Awaitable[LoRARequest | ErrorResponse]], name: str
        ) -> LoRARequest | ErrorResponse:
            is_new = name not in self._models.lora_requests
            answer = await original(name)
            if is_new and name in self._models.lora_requests:
                adapters.loaded(*self._describe(name))
            return answer

        wrap(self._models, "load_lora_adapter", load)
        wrap(self._models, "unload_lora_adapter", unload)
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
        held: LoRARequest = self._models.lora_requests[name]
        return name, held.lora_path, {"is_3d": held.is_3d_lora_weight, "base": held.base_model_name}


def _check(answer: ErrorResponse | str) -> None:
    """vLLM answers with a string when it has succeeded."""
    if not isinstance(answer, str):
        raise RecoverError(answer.error.message)
