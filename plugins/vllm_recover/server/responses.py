"""vLLM's stored responses, for `llm_recover.engine.server.responses`."""

from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from llm_recover.engine.server.responses import SharedResponses


def share(serving: OpenAIServingResponses | None) -> None:
    if serving and serving.enable_store:
        SharedResponses(serving, ["response_store", "msg_store"], _fail)


def _fail(response: ResponsesResponse, reason: str) -> None:
    """vLLM's responses have no field for the reason."""
    response.status = "failed"
