"""The request to /generate with which a decode server has a prompt prefilled again."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import msgspec

from llm_recover.resume.journal import Journal

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput

# These mean something only in the server that has set them.
_LOCAL_FIELDS = ("rid", "stream", "lora_id", "received_time", "http_worker_ipc", "background")


def body(
    journal: Journal, typed: GenerateReqInput, request: TokenizedGenerateReqInput, output: list[int]
) -> bytes:
    """`typed` is `request` before it was tokenized. `output` is what it has generated so far."""
    fields = {
        field.name: value
        for field in dataclasses.fields(typed)
        if field.name not in _LOCAL_FIELDS and (value := getattr(typed, field.name)) is not None
    }
    fields["bootstrap_room"] = request.bootstrap_room
    fields["routed_dp_rank"] = request.disagg_prefill_dp_rank
    if not typed.contains_mm_input():
        fields["text"] = None
        fields["input_ids"] = list(request.input_ids)
    if output:
        if not fields.get("input_ids"):
            journal.end("its prompt has media, and cannot be prefilled together with its output")
        # The decode server computes the last token itself, and drops the one that is sampled here.
        fields["input_ids"] = [*fields["input_ids"], *output[:-1]]
        fields["sampling_params"] = {"max_new_tokens": 1}
        fields["return_logprob"] = False
    return msgspec.json.encode(fields)
