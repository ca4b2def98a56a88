"""SGLang's stored responses, for `llm_recover.engine.server.responses`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_recover.engine.server.responses import SharedResponses

if TYPE_CHECKING:
    from sglang.srt.entrypoints.openai.protocol import ResponsesResponse
    from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses


def share(serving: OpenAIServingResponses | None) -> None:
    if serving and serving.enable_response_store:
        SharedResponses(serving, ["response_store", "msg_store", "call_store"], _fail)


def _fail(response: ResponsesResponse, reason: str) -> None:
    response.status = "failed"
    response.error = {"code": "server_error", "message": reason}
