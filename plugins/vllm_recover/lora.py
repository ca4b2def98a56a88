"""vLLM's LoRA adapters, for `llm_recover.engine.adapters`."""

from typing import Any

from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest

from llm_recover.engine.adapters import Adapters
from llm_recover.errors import RecoverError


class LoraHost:
    def __init__(self, models: Any) -> None:
        self._models = models
        self._load, self._unload = models.load_lora_adapter, models.unload_lora_adapter

    def at_start(self) -> list[tuple[str, str, dict[str, Any]]]:
        return [self._describe(name) for name in self._models.lora_requests]

    def watch(self, adapters: Adapters) -> None:
        async def load(request: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(answer := await self._load(request, *args, **kwargs), str):
                adapters.loaded(*self._describe(request.lora_name))
            return answer

        async def unload(request: Any) -> Any:
            if isinstance(answer := await self._unload(request), str):
                adapters.unloaded(request.lora_name)
            return answer

        self._models.load_lora_adapter, self._models.unload_lora_adapter = load, unload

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
