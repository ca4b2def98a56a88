"""SGLang's LoRA adapters, for `llm_recover.engine.server.adapters`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import (
    LoadLoRAAdapterReqInput,
    LoRAUpdateOutput,
    UnloadLoRAAdapterReqInput,
)

from llm_recover.engine.server.adapters import AdapterHost, LoadedAdapters
from llm_recover.errors import RecoverError
from sglang_recover.server.inputs import on_hub

if TYPE_CHECKING:
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


class SglangAdapterHost(AdapterHost):
    def __init__(self, manager: TokenizerManager) -> None:
        self._manager: TokenizerManager = manager
        self._load = manager.load_lora_adapter
        self._unload = manager.unload_lora_adapter

    def at_start(self) -> list[tuple[str, str, dict[str, Any]]]:
        return [_describe(held) for held in self._manager.lora_ref_cache.values()]

    def watch(self, adapters: LoadedAdapters) -> None:
        async def load(request: LoadLoRAAdapterReqInput, *args: object) -> LoRAUpdateOutput:
            try:
                request.lora_path = await adapters.pin(request.lora_path, on_hub())
            except RecoverError as error:
                return LoRAUpdateOutput(success=False, error_message=str(error))
            answer = await self._load(request, *args)
            if answer.success:
                adapters.loaded(*_describe(request))
            return answer

        async def unload(request: UnloadLoRAAdapterReqInput, *args: object) -> LoRAUpdateOutput:
            answer = await self._unload(request, *args)
            if answer.success:
                adapters.unloaded(request.lora_name)
            return answer

        self._manager.load_lora_adapter = load
        self._manager.unload_lora_adapter = unload

    async def load(self, name: str, path: str, options: dict[str, Any]) -> None:
        _check(await self._load(LoadLoRAAdapterReqInput(lora_name=name, lora_path=path, **options)))

    async def unload(self, name: str) -> None:
        if name in self._manager.lora_registry.get_all_adapters():  # SGLang may have evicted it
            _check(await self._unload(UnloadLoRAAdapterReqInput(lora_name=name)))
        # Otherwise a request that names the adapter would load it again from its old path.
        self._manager.lora_ref_cache.pop(name, None)


def _describe(adapter: LoRARef | LoadLoRAAdapterReqInput) -> tuple[str, str, dict[str, Any]]:
    return adapter.lora_name, adapter.lora_path, {"pinned": bool(adapter.pinned)}


def _check(answer: LoRAUpdateOutput) -> None:
    if not answer.success:
        raise RecoverError(answer.error_message)
