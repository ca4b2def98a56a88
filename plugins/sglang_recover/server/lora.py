"""SGLang's LoRA adapters, for `llm_recover.engine.server.adapters`."""

from typing import Any

from sglang.srt.managers.io_struct import (
    LoadLoRAAdapterReqInput,
    LoadLoRAAdapterReqOutput,
    UnloadLoRAAdapterReqInput,
)

from llm_recover.engine.server.adapters import LoadedAdapters
from llm_recover.errors import RecoverError
from sglang_recover.server.inputs import on_hub


class LoraHost:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._load, self._unload = manager.load_lora_adapter, manager.unload_lora_adapter

    def at_start(self) -> list[tuple[str, str, dict[str, Any]]]:
        return [_describe(held) for held in self._manager.lora_ref_cache.values()]

    def watch(self, adapters: LoadedAdapters) -> None:
        async def load(request: Any, *args: Any) -> Any:
            try:
                request.lora_path = await adapters.pin(request.lora_path, on_hub())
            except RecoverError as error:
                return LoadLoRAAdapterReqOutput(success=False, error_message=str(error))
            if (answer := await self._load(request, *args)).success:
                adapters.loaded(*_describe(request))
            return answer

        async def unload(request: Any, *args: Any) -> Any:
            if (answer := await self._unload(request, *args)).success:
                adapters.unloaded(request.lora_name)
            return answer

        self._manager.load_lora_adapter, self._manager.unload_lora_adapter = load, unload

    async def load(self, name: str, path: str, options: dict[str, Any]) -> None:
        _check(await self._load(LoadLoRAAdapterReqInput(lora_name=name, lora_path=path, **options)))

    async def unload(self, name: str) -> None:
        if name in self._manager.lora_registry.get_all_adapters():  # or SGLang has evicted it
            _check(await self._unload(UnloadLoRAAdapterReqInput(lora_name=name)))
        self._manager.lora_ref_cache.pop(name, None)  # or a request would load whatever is there


def _describe(adapter: Any) -> tuple[str, str, dict[str, Any]]:
    return adapter.lora_name, adapter.lora_path, {"pinned": bool(adapter.pinned)}


def _check(answer: Any) -> None:
    if not answer.success:
        raise RecoverError(answer.error_message)
