"""Keeps a resumed request to the prompt that it began with."""

from array import array
from collections.abc import Awaitable, Callable
from typing import Any

from llm_recover.resume.journal import Track, current_journal
from llm_recover.resume.prompt import Prompt, pack


async def identify_media(original: Callable[..., Awaitable[Any]], manager: Any, *args: Any) -> Any:
    """The scheduler would do this, and now need not."""
    media = await original(manager, *args)
    if current_journal.get():
        await manager.mm_processor.hash_executor.set_pad_values(media.mm_items)
    return media


def keep(track: Track[Any], manager: Any, request: Any) -> None:
    items = request.mm_inputs.mm_items if request.mm_inputs else []
    adapters = manager.lora_ref_cache.values() if request.lora_id else []
    now = Prompt(
        pack(request.input_ids),
        # An adapter that was unloaded under the request is not among them.
        next((held.lora_path for held in adapters if held.lora_id == request.lora_id), None),
        [item.identity.hex() for item in items],
    )
    began = track.begin(now)
    if began == now:
        return
    if items:  # their positions are worked into tensors by now
        track.journal.end("its prompt has media, and is now rendered differently")
    request.input_ids = array("q", began.tokens)
