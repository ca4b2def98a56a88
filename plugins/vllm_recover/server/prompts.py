"""Keeps a resumed request to the prompt that it began with."""

import copy
import dataclasses
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import xxhash
from vllm.multimodal.media.base import MediaIO
from vllm.multimodal.media.connector import MediaConnector
from vllm.v1.engine import EngineCoreRequest

from llm_recover.inputs.origins import digest_of
from llm_recover.resume.journal import Track, current_journal
from llm_recover.resume.prompt import Prompt, pack


async def load_from_url(
    original: Callable[..., Awaitable[object]],
    connector: MediaConnector,
    url: str,
    media_io: MediaIO[Any],
    **kwargs: object,
) -> object:
    """Notes what was fetched. vLLM's own hashes may be a client's choice, or a request's id."""
    if (journal := current_journal.get()) is None:
        return await original(connector, url, media_io, **kwargs)

    def note(digest: str) -> None:
        journal.fetched_media.append(xxhash.xxh3_64_hexdigest(ascii(url).encode()) + digest)

    def load_bytes(data: bytes) -> object:
        note(xxhash.xxh3_128_hexdigest(data))
        return media_io.load_bytes(data)

    def load_file(path: Path) -> object:
        note(digest_of(path))
        return media_io.load_file(path)

    watched = copy.copy(media_io)
    if url[:5].lower() != "data:":  # such a URL holds its content, which cannot change
        vars(watched).update(load_bytes=load_bytes, load_file=load_file)
    return await original(connector, url, watched, **kwargs)


def keep(track: Track[Any], request: EngineCoreRequest) -> None:
    features = request.mm_features or []
    now = Prompt(
        pack(request.prompt_token_ids or []),
        request.lora_request.lora_path if request.lora_request else None,
        sorted(track.journal.fetched_media),  # they are fetched side by side
        [feature.mm_position.offset for feature in features],
    )
    began = track.begin(now)
    if began == now:
        return
    if request.prompt_embeds is not None or len(began.media_offsets) != len(features):
        track.journal.end("its prompt is now rendered differently")
    request.prompt_token_ids = began.tokens
    for feature, offset in zip(features, began.media_offsets, strict=True):
        feature.mm_position = dataclasses.replace(feature.mm_position, offset=offset)
