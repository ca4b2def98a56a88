"""Keeps a resumed request to the prompt that it began with."""

from __future__ import annotations

from array import array
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from llm_recover.resume.journal import Track, current_journal
from llm_recover.resume.prompt import Prompt, pack

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.req_types import MultimodalProcessorOutput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


async def identify_media(
    original: Callable[..., Awaitable[MultimodalProcessorOutput]],
    manager: TokenizerManager,
    *args: object,
) -> MultimodalProcessorOutput:
    """Hash the media here, where `keep` needs the hashes. The scheduler then skips that work."""
    media = await original(manager, *args)
    if current_journal.get():
        await manager.mm_processor.hash_executor.set_pad_values(media.mm_items)
    return media


def keep(track: Track[Any], manager: TokenizerManager, request: TokenizedGenerateReqInput) -> None:
    items = request.mm_inputs.mm_items if request.mm_inputs else []
    media = [item.identity.hex() for item in items]
    now = Prompt(pack(request.input_ids), _adapter_path(manager, request), media)
    began = track.begin(now)
    if began == now:
        return
    if items:  # their positions in the prompt are in tensors by now, so its tokens must stay
        track.journal.end("its prompt has media, and is now rendered differently")
    request.input_ids = array("q", began.tokens)


def _adapter_path(manager: TokenizerManager, request: TokenizedGenerateReqInput) -> str | None:
    """None also if the request's adapter has been unloaded meanwhile."""
    if request.lora_id:
        for adapter in manager.lora_ref_cache.values():
            if adapter.lora_id == request.lora_id:
                return str(adapter.lora_path)
    return None
