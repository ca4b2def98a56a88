"""Lets a resumed request go on with its LoRA adapter, though that has been unloaded or replaced.

vLLM unloads an adapter only by forgetting its name, and the requests that have it go on. A worker
reads whichever adapter a request brings. The supervisor keeps the copy until those requests end.
"""

from pathlib import Path

import msgspec
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.lora.request import LoRARequest

from llm_recover.contract.pins import name_in
from llm_recover.resume.journal import Journal, current_journal


def note_use(journal: Journal, adapter: LoRARequest) -> None:
    journal.settle(_subject(adapter.lora_name), msgspec.json.encode(adapter).decode())


class AdaptersByName(dict[str, LoRARequest]):
    """vLLM's loaded adapters. Only a resumed request also finds the one that it began with."""

    def __init__(self, models: OpenAIServingModels) -> None:
        super().__init__(models.lora_requests)
        self._ids = models.lora_id_counter
        self._revived: dict[str, LoRARequest] = {}  # by path, so that a worker reads each once

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._unloaded(name) is not None

    def __getitem__(self, name: str) -> LoRARequest:
        return self._unloaded(name) or super().__getitem__(name)

    def _unloaded(self, name: object) -> LoRARequest | None:
        journal = current_journal.get()
        noted = journal.fact(_subject(name)) if journal and journal.is_resumed else None
        if noted is None:
            return None
        adapter: LoRARequest = msgspec.json.decode(noted, type=LoRARequest)
        path = adapter.lora_path
        loaded = self.get(adapter.lora_name)
        if loaded and loaded.lora_path == path:
            return None
        # Only a pinned copy has the same weights for sure. A missing one would end the worker.
        if name_in(path) == path or not Path(path).exists():
            return None
        if path not in self._revived:
            self._revived[path] = msgspec.structs.replace(adapter, lora_int_id=self._ids.inc(1))
        return self._revived[path]


def _subject(name: object) -> str:
    return f"the adapter {name}"
